//! Reduces a piece to the moments of its sets.
//!
//! One pass sums the distances from a guess at the mean, and their squares. That is accurate if
//! the guess is within a standard deviation. The sums themselves show when it was not,
//! and then the block, still in the cache, is summed again around its true mean. Short runs
//! always take the second pass, which costs them less than the check.

use fearless_simd::prelude::*;

use super::cache::{aligned_zeros, prefetch};
use super::segments::{Pattern, for_segments};
use super::tile::{repeat_start, tile_len};
use super::vector::{LANES, Place, Vector, narrow, remainder, vectors, widen};
use crate::Element;
use crate::geometry::Piece;
use crate::moments::WideMoments;
use crate::problem::Problem;

/// Elements between two checks of the guess. Short sums also keep rounding errors small.
const BLOCK: usize = 4096;
const SHORT_RUN: usize = 128;
/// Rows of a tile that are summed in registers, which saves stores and rounding errors.
const ROWS: usize = 8;

/// Whether subtracting the mean's share would cancel more than one bit of the sum of squares. A poor
/// guess can also make that overflow.
#[inline(always)]
fn cancels(sum: f32, squares: f32, count: f32) -> bool {
    sum * (sum / count) > 0.5 * squares || squares == f32::INFINITY
}

#[inline(always)]
fn moments_around(centre: f32, count: usize, sum: f64, squares: f64) -> WideMoments {
    let offset = sum / count as f64;
    let m2 = squares - sum * offset;
    WideMoments { count: count as u32, pivot: centre, offset, m2: if m2 < 0.0 { 0.0 } else { m2 } }
}

#[inline(always)]
pub(super) fn piece_moments<S: Simd, T: Element>(
    simd: S,
    problem: &Problem,
    piece: &Piece,
    input: &[T],
) -> Vec<WideMoments> {
    let mut sets = vec![WideMoments::default(); piece.sets().len()];
    let mut stores = Default::default();
    for_segments(
        problem,
        piece,
        problem.padding.is_none(),
        #[inline(always)]
        |segment| {
            let (values, sets) = (&input[segment.valid.clone()], &mut sets[segment.set..]);
            if values.is_empty() {
            } else if Pattern::of(piece.whole) == Pattern::Columns {
                Columns::new(&mut stores, tile_len(piece)).add(
                    simd,
                    piece,
                    problem.centred(),
                    values,
                    sets,
                );
            } else if values.len() <= SHORT_RUN {
                let onward = &input[segment.valid.start..];
                sets[0] =
                    sets[0].join(short_moments(simd, onward, values.len(), problem.centred()));
            } else {
                sets[0] = sets[0].join(run_moments(simd, values, problem.centred()));
            }
        },
    );
    if problem.has_tiny_eps() {
        mark_lost_spread(problem, piece, input, &mut sets);
    }
    sets
}

/// Only a constant set may have no spread at all, even where the squares underflow.
#[inline(never)]
fn mark_lost_spread<T: Element>(
    problem: &Problem,
    piece: &Piece,
    input: &[T],
    sets: &mut [WideMoments],
) {
    let (size, is_columns) = (piece.size, Pattern::of(piece.whole) == Pattern::Columns);
    for_segments(problem, piece, false, |segment| {
        for (index, &value) in input[segment.valid].iter().enumerate() {
            let set = &mut sets
                [segment.set + if is_columns { index % size.channels() / size.group } else { 0 }];
            if set.m2 == 0.0 && value.into() != set.pivot {
                set.m2 = f64::MIN_POSITIVE;
            }
        }
    });
}

/// The sum of the distances from `centre`, and of their squares.
#[inline(always)]
fn run_sums<S: Simd, T: Element>(simd: S, values: &[T], centre: f32) -> (f32, f32) {
    // Several accumulators, so that an addition need not wait for the last.
    let mut sums = [Distances::zero(simd); 4];
    let (groups, rest) = values.as_chunks::<LANES>().0.as_chunks::<4>();
    for group in groups {
        for (sums, values) in sums.iter_mut().zip(group) {
            sums.add(widen(simd, values) - centre);
        }
    }
    for values in rest {
        sums[0].add(widen(simd, values) - centre);
    }
    if let Some(place) = remainder(values.len()) {
        sums[1].add(place.fresh(place.load(simd, values) - centre));
    }
    let [a, b, c, d] = sums;
    (
        ((a.sum + b.sum) + (c.sum + d.sum)).reduce_sum(),
        ((a.squares + b.squares) + (c.squares + d.squares)).reduce_sum(),
    )
}

#[derive(Clone, Copy)]
struct Distances<S: Simd> {
    sum: Vector<S>,
    squares: Vector<S>,
}

impl<S: Simd> Distances<S> {
    #[inline(always)]
    fn zero(simd: S) -> Self {
        Self { sum: Vector::splat(simd, 0.0), squares: Vector::splat(simd, 0.0) }
    }

    #[inline(always)]
    fn add(&mut self, distance: Vector<S>) {
        *self =
            Self { sum: self.sum + distance, squares: distance.mul_add(distance, self.squares) };
    }
}

/// The moments of the first `len` values. Those after them only let a whole vector be loaded.
#[inline(always)]
fn short_moments<S: Simd, T: Element>(
    simd: S,
    values: &[T],
    len: usize,
    centred: bool,
) -> WideMoments {
    let (whole, last) = (vectors(values, (len - 1) / LANES), Place::nth((len - 1) / LANES, len));
    let last_values = last.load(simd, values);
    let mut pivot = 0.0;
    if centred {
        pivot = last_values[0];
        let mut sum = last.fresh(last_values - pivot);
        for values in whole {
            sum += widen(simd, values) - pivot;
        }
        pivot += sum.reduce_sum() / len as f32;
    }
    let mut distances = Distances::zero(simd);
    distances.add(last.fresh(last_values - pivot));
    for values in whole {
        distances.add(widen(simd, values) - pivot);
    }
    let sum = if centred { distances.sum.reduce_sum() } else { 0.0 };
    moments_around(pivot, len, sum.into(), distances.squares.reduce_sum().into())
}

#[inline(always)]
fn run_moments<S: Simd, T: Element>(simd: S, values: &[T], centred: bool) -> WideMoments {
    let mut moments = WideMoments::default();
    // The first guess is an element, so that a constant run has no error at all.
    let mut centre = if centred { values[0].into() } else { 0.0 };
    if centred {
        centre += (widen(simd, &values[..LANES]) - centre).reduce_sum() / LANES as f32;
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
        (moments, centre) = (moments.join(block), centre + block.offset as f32);
    }
    moments
}

/// The same sums for each lane of a tile, down a channels-last sample.
struct Columns<'a> {
    centres: &'a mut [f32],
    sums: &'a mut [f32],
    squares: &'a mut [f32],
}

impl<'a> Columns<'a> {
    fn new(stores: &'a mut [Vec<f32>; 3], tile: usize) -> Self {
        let [centres, sums, squares] = stores.each_mut().map(|store| aligned_zeros(store, tile, 0));
        Self { centres, sums, squares }
    }

    #[inline(always)]
    fn add<S: Simd, T: Element>(
        &mut self,
        simd: S,
        piece: &Piece,
        centred: bool,
        values: &[T],
        sets: &mut [WideMoments],
    ) {
        let channels = piece.size.channels();
        for place in (0..if centred { channels.div_ceil(LANES) } else { 0 })
            .map(|index| Place::nth(index, channels))
        {
            place.store(place.load(simd, &values[..channels]), self.centres);
        }
        // A few rows give the first guess.
        let first_rows = &values[..values.len().min(self.centres.len().max(16 * channels))];
        for (attempt, rows) in
            [first_rows, values, values].into_iter().enumerate().skip(usize::from(!centred))
        {
            self.sum(simd, rows, channels);
            if !centred {
                self.sums.fill(0.0);
                break;
            }
            let count = (rows.len() / channels) as f32;
            let sums = self.sums[..channels].iter().zip(&*self.squares);
            let is_poor =
                sums.fold(false, |any, (&sum, &squares)| any | cancels(sum, squares, count));
            if attempt == 2 || (rows.len() == values.len() && !is_poor) {
                break;
            }
            self.centres
                .iter_mut()
                .zip(&self.sums[..channels])
                .for_each(|(centre, sum)| *centre += sum / count);
        }
        let mut by_channel = self.centres.iter().zip(&*self.sums).zip(&*self.squares);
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

    /// Leaves the sums of each channel in the first lanes.
    #[inline(always)]
    fn sum<S: Simd, T: Element>(&mut self, simd: S, values: &[T], channels: usize) {
        repeat_start(self.centres, channels);
        self.sums.fill(0.0);
        self.squares.fill(0.0);
        let mut groups = values.chunks_exact(ROWS * self.centres.len());
        for rows in &mut groups {
            self.add_rows::<S, T, ROWS>(simd, rows);
        }
        for row in groups.remainder().chunks(self.centres.len()) {
            self.add_rows::<S, T, 1>(simd, row);
        }
        fold_tile(self.sums, channels);
        fold_tile(self.squares, channels);
    }

    #[inline(always)]
    fn add_rows<S: Simd, T: Element, const N: usize>(&mut self, simd: S, rows: &[T]) {
        let (len, count) = (rows.len() / N, rows.len() / N / LANES);
        let (centres, sums, squares) =
            (&self.centres[..len], &mut self.sums[..len], &mut self.squares[..len]);
        let whole: [_; N] = std::array::from_fn(|row| vectors(&rows[row * len..], count));
        let lanes =
            sums.as_chunks_mut::<LANES>().0.iter_mut().zip(squares.as_chunks_mut::<LANES>().0);
        for (index, ((sums, squares), centre)) in lanes.zip(vectors(centres, count)).enumerate() {
            let (centre, mut own) = (widen(simd, centre), Distances::zero(simd));
            for row in whole {
                // The processor does not foresee this zigzag.
                prefetch(&row[index], size_of_val(rows));
                own.add(widen(simd, &row[index]) - centre);
            }
            (*sums, *squares) =
                (narrow(widen(simd, sums) + own.sum), narrow(widen(simd, squares) + own.squares));
        }
        if let Some(place) = remainder(len) {
            let (centre, mut own) = (place.load(simd, centres), Distances::zero(simd));
            for row in rows.chunks(len) {
                own.add(place.load(simd, row) - centre);
            }
            place.add_to(place.fresh(own.sum), sums);
            place.add_to(place.fresh(own.squares), squares);
        }
    }
}

/// Adds up the lanes of each channel, pairwise, into the first of them.
#[inline(always)]
pub(super) fn fold_tile(mut lanes: &mut [f32], channels: usize) {
    while lanes.len() > channels {
        let (low, high) = lanes.split_at_mut((lanes.len() / channels).div_ceil(2) * channels);
        low.iter_mut().zip(high).for_each(|(low, high)| *low += *high);
        lanes = low;
    }
}
