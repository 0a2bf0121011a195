//! Reduces a piece to the moments of its sets.
//!
//! One pass sums the distances from a guess at the mean, and their squares. That is accurate if
//! the guess is within a standard deviation. The sums themselves show when it was not,
//! and then the block, still in the cache, is summed again around its true mean.

use fearless_simd::prelude::*;

use super::segments::{Pattern, for_segments, repeat_start, tile_len};
use super::vector::{LANES, Vector, for_places};
use crate::geometry::Piece;
use crate::problem::Problem;
use crate::{Element, Moments};

/// Elements between two checks of the guess. Short sums also keep rounding errors small.
const BLOCK: usize = 2048;
/// Rows of a tile that are summed in registers, which saves stores and rounding errors.
const ROWS: usize = 8;

/// Whether subtracting the mean's share would cancel more than one bit of the sum of squares.
#[inline(always)]
fn cancels(sum: f32, squares: f32, count: f32) -> bool {
    sum * (sum / count) > 0.5 * squares
}

#[inline(always)]
fn moments_around(centre: f32, count: usize, sum: f64, squares: f64) -> Moments {
    let offset = sum / count as f64;
    let m2 = squares - sum * offset;
    Moments::around(count as u32, f64::from(centre) + offset, if m2 < 0.0 { 0.0 } else { m2 })
}

#[inline(always)]
pub(super) fn piece_moments<S: Simd, T: Element>(
    simd: S,
    problem: &Problem,
    piece: &Piece,
    input: &[T],
) -> Vec<Moments> {
    let mut sets = vec![Moments::default(); piece.sets().len()];
    let mut columns = Columns::default();
    for_segments(
        problem,
        piece,
        problem.padding.is_none(),
        #[inline(always)]
        |segment| {
            let (values, sets) = (&input[segment.valid], &mut sets[segment.set..]);
            if values.is_empty() {
            } else if Pattern::of(piece.whole) == Pattern::Columns {
                columns.add(simd, piece, values, sets);
            } else {
                sets[0] = sets[0].join(run_moments(simd, values, problem.centred()));
            }
        },
    );
    sets
}

/// The sum of the distances from `centre`, and of their squares.
#[inline(always)]
fn run_sums<S: Simd, T: Element>(simd: S, values: &[T], centre: f32) -> (f32, f32) {
    let zero = Vector::splat(simd, 0.0);
    // Two accumulators take turns, so that each addition need not wait for the last.
    let (mut sums, mut squares) = ([zero; 2], [zero; 2]);
    for_places(
        values.len(),
        #[inline(always)]
        |place| {
            let distance = place.fresh(place.load(simd, values) - centre);
            sums = [sums[1], sums[0] + distance];
            squares = [squares[1], distance.mul_add(distance, squares[0])];
        },
    );
    ((sums[0] + sums[1]).reduce_sum(), (squares[0] + squares[1]).reduce_sum())
}

#[inline(always)]
fn run_moments<S: Simd, T: Element>(simd: S, values: &[T], centred: bool) -> Moments {
    let mut moments = Moments::default();
    // The first guess is an element, so that a constant run has no error at all.
    let mut centre = if centred { values[0].into() } else { 0.0 };
    if centred && values.len() > 4 * LANES {
        centre += run_sums(simd, &values[..LANES], centre).0 / LANES as f32;
    }
    for block in values.chunks(BLOCK) {
        let count = block.len() as f32;
        let (mut sum, mut squares) = (0.0, 0.0);
        for retry in [false, true] {
            centre += if retry { sum / count } else { 0.0 };
            (sum, squares) = run_sums(simd, block, centre);
            if !centred || !cancels(sum, squares, count) {
                break;
            }
        }
        let block = moments_around(
            centre,
            block.len(),
            if centred { sum.into() } else { 0.0 },
            squares.into(),
        );
        (moments, centre) = (moments.join(block), block.pivot);
    }
    moments
}

/// The same sums for each lane of a tile, down a channels-last sample.
#[derive(Default)]
struct Columns {
    centres: Vec<f32>,
    sums: Vec<f32>,
    squares: Vec<f32>,
}

impl Columns {
    #[inline(always)]
    fn add<S: Simd, T: Element>(
        &mut self,
        simd: S,
        piece: &Piece,
        values: &[T],
        sets: &mut [Moments],
    ) {
        let (channels, tile) = (piece.size.channels(), tile_len(piece));
        self.centres.clear();
        self.centres.extend(values[..channels].iter().map(|&value| value.into()));
        self.centres.resize(tile, 0.0);
        // A few rows give the first guess.
        let first_rows = &values[..values.len().min(tile.max(16 * channels))];
        for (attempt, rows) in [first_rows, values, values].into_iter().enumerate() {
            if attempt > 0 {
                let count =
                    (if attempt == 1 { first_rows } else { values }.len() / channels) as f32;
                self.centres
                    .iter_mut()
                    .zip(&self.sums)
                    .for_each(|(centre, sum)| *centre += sum / count);
            }
            self.sum(simd, rows, channels, tile);
            let count = (rows.len() / channels) as f32;
            let sums = self.sums.iter().zip(&self.squares);
            if rows.len() == values.len()
                && !sums.fold(false, |any, (&sum, &squares)| any | cancels(sum, squares, count))
            {
                break;
            }
        }
        let mut by_channel = self.centres.iter().zip(&self.sums).zip(&self.squares);
        for set in &mut sets[..piece.size.groups] {
            for ((&centre, &sum), &squares) in by_channel.by_ref().take(piece.size.group) {
                *set = set.join(moments_around(
                    centre,
                    values.len() / channels,
                    sum.into(),
                    squares.into(),
                ));
            }
        }
    }

    /// Leaves one sum of each kind for each channel.
    #[inline(always)]
    fn sum<S: Simd, T: Element>(&mut self, simd: S, values: &[T], channels: usize, tile: usize) {
        repeat_start(&mut self.centres, channels);
        for sums in [&mut self.sums, &mut self.squares] {
            sums.clear();
            sums.resize(tile, 0.0);
        }
        let (whole_rows, last_row) = values.split_at(values.len() / tile * tile);
        for rows in whole_rows.chunks(ROWS * tile).chain([last_row]) {
            let len = rows.len().min(tile);
            let (centres, sums, squares) =
                (&self.centres[..len], &mut self.sums[..len], &mut self.squares[..len]);
            for_places(
                len,
                #[inline(always)]
                |place| {
                    let centre = place.load(simd, centres);
                    let [mut sum, mut square] = [Vector::splat(simd, 0.0); 2];
                    let mut rest = rows;
                    while let Some((row, later)) = rest.split_at_checked(len) {
                        let distance = place.load(simd, row) - centre;
                        (sum, square, rest) =
                            (sum + distance, distance.mul_add(distance, square), later);
                    }
                    place.add_to(place.fresh(sum), sums);
                    place.add_to(place.fresh(square), squares);
                },
            );
        }
        fold_tile(&mut self.sums, channels);
        fold_tile(&mut self.squares, channels);
    }
}

/// Adds up the lanes of each channel, pairwise.
#[inline(always)]
pub(super) fn fold_tile(lanes: &mut Vec<f32>, channels: usize) {
    while lanes.len() > channels {
        let kept = (lanes.len() / channels).div_ceil(2) * channels;
        let (low, high) = lanes.split_at_mut(kept);
        low.iter_mut().zip(high).for_each(|(low, high)| *low += *high);
        lanes.truncate(kept);
    }
}
