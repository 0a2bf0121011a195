//! The backward pass over a piece. `shaders/parts/backward.wesl` has the formulas.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::cache::aligned_zeros;
use super::moments::fold_tile;
use super::parameters::{Spread, sums_by};
use super::segments::{Pattern, Segment, Statistics, has_short_segments};
use super::spans::{Block, Context, Results, Span};
use super::tile::{SHORT_TILE, tile_len};
use super::tree::Subarray;
use super::vector::{Coefficient, Vector};
use super::walk::{Visitor, walk};
use crate::{Element, Operand};

/// Writes the gradients of the input and the residual.
struct Backward<'a, T> {
    results: Results<'a, T>,
    frozen: bool,
    block: Block,
}

impl<T: Element> Visitor<T> for Backward<'_, T> {
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn visit<S: Simd, A: Coefficient, B: Coefficient>(
        &mut self,
        simd: S,
        span: Span<'_, T, A, B>,
        range: Range<usize>,
    ) {
        let (results, frozen) = (self.results.part(&range), self.frozen);
        let Statistics { rstd, mean_gradient, mean_projection, .. } = span.statistics;
        // No result is an input here, so lanes that repeat are simply written twice.
        span.for_gradients(
            simd,
            &mut self.block,
            #[inline(always)]
            |place, gradient, normalized| {
                let mut scaled = gradient * span.affine.scale.at(simd, place);
                if !frozen {
                    scaled -= normalized
                        .mul_add(mean_projection.at(simd, place), mean_gradient.at(simd, place));
                }
                if !results.first.is_empty() {
                    place.store(scaled * rstd.at(simd, place), results.first);
                }
                if !results.second.is_empty() {
                    place.store(gradient, results.second);
                }
            },
        );
    }

    #[inline(always)]
    fn finish(&mut self, segment: &Segment) {
        self.results.zero_padding(segment);
    }
}

#[inline(always)]
pub(super) fn write_gradients<S: Simd, T: Element>(
    simd: S,
    context: Context<'_, T>,
    results: Results<'_, T>,
) {
    walk(
        simd,
        context,
        &mut Backward { results, frozen: context.problem.frozen(), block: Block::default() },
    );
}

/// The sum of a gradient, and of that gradient times the normalized input. Any number of terms may be
/// added one after another, which `f32` would not bear.
pub(super) type Sums = [f64; 2];

/// Vectors that are summed in `f32` before their total joins a [`Sums`].
const SUMMED_VECTORS: usize = 128;

pub(super) fn add_sums(a: Sums, b: Sums) -> Sums {
    [a[0] + b[0], a[1] + b[1]]
}

/// Sums for each set, of the scaled gradient, and those for the bias's and the scale's gradients.
#[derive(Default)]
pub(super) struct PieceSums {
    pub sets: Subarray<Sums>,
    pub parameters: [Subarray<f64>; 2],
}

/// The same while they are summed, with the unscaled gradient's for each of the piece's scales.
struct OpenSums {
    sets: Subarray<Sums>,
    parameters: Vec<Sums>,
}

/// The sums from a segment's first set and channel on.
struct Totals<'a> {
    sets: &'a mut [Sums],
    /// Empty if they are not wanted.
    parameters: &'a mut [Sums],
    scale: &'a [f32],
}

impl OpenSums {
    #[inline(always)]
    fn from<'a, T>(&'a mut self, context: &Context<'a, T>, segment: &Segment) -> Totals<'a> {
        let first = context.affine.index(segment);
        Totals {
            sets: &mut self.sets.values[segment.set..],
            parameters: self.parameters.get_mut(first..).unwrap_or_default(),
            scale: context.affine.from(first).scale,
        }
    }
}

impl Totals<'_> {
    /// Adds one channel's sums of the unscaled gradient to its set and to its parameter.
    #[inline(always)]
    fn add(&mut self, set: usize, channel: usize, sums: Sums) {
        let scale = f64::from(self.scale[channel]);
        self.sets[set] = add_sums(self.sets[set], [sums[0] * scale, sums[1] * scale]);
        self.add_to_parameter(channel, sums);
    }

    #[inline(always)]
    fn add_to_parameter(&mut self, channel: usize, sums: Sums) {
        if let Some(parameter) = self.parameters.get_mut(channel) {
            *parameter = add_sums(*parameter, sums);
        }
    }
}

struct Summing<'a, T> {
    context: Context<'a, T>,
    sums: OpenSums,
    /// The lanes keep the terms of every element, to be added up afterwards.
    by_element: bool,
    /// Over the segment so far: of the scaled gradient in rows, and of the unscaled one in lines.
    along: Sums,
    /// For each lane, of the unscaled gradient. Empty if it is not needed.
    lanes: [&'a mut [f32]; 2],
    block: Block,
}

#[inline(always)]
fn flush<S: Simd>(vectors: &mut [Vector<S>; 2], total: &mut Sums) {
    *total = add_sums(*total, [vectors[0].reduce_sum().into(), vectors[1].reduce_sum().into()]);
    *vectors = [Vector::splat(vectors[0].simd, 0.0); 2];
}

impl<T: Element> Visitor<T> for Summing<'_, T> {
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn visit<S: Simd, A: Coefficient, B: Coefficient>(
        &mut self,
        simd: S,
        span: Span<'_, T, A, B>,
        range: Range<usize>,
    ) {
        let pattern = Pattern::of(self.context.piece.whole);
        let mut along = [Vector::splat(simd, 0.0); 2];
        let (first, total) = (if self.by_element { range.start } else { 0 }, &mut self.along);
        let [plain, projected] = self.lanes.each_mut().map(|lanes| &mut lanes[first..]);
        let mut vectors = 0;
        span.for_gradients(
            simd,
            &mut self.block,
            #[inline(always)]
            |place, gradient, normalized| {
                let mut terms = [place.fresh(gradient), place.fresh(gradient * normalized)];
                if !plain.is_empty() {
                    place.add_to(terms[0], plain);
                    place.add_to(terms[1], projected);
                }
                if pattern == Pattern::Rows {
                    let scale = span.affine.scale.at(simd, place);
                    terms = [terms[0] * scale, terms[1] * scale];
                }
                along = [along[0] + terms[0], along[1] + terms[1]];
                vectors += 1;
                if vectors % SUMMED_VECTORS == 0 {
                    flush(&mut along, total);
                }
            },
        );
        if pattern != Pattern::Columns {
            flush(&mut along, total);
        }
    }

    #[inline(always)]
    fn finish(&mut self, segment: &Segment) {
        if self.by_element {
            return;
        }
        let (piece, along) = (self.context.piece, std::mem::take(&mut self.along));
        let mut totals = self.sums.from(&self.context, segment);
        match Pattern::of(piece.whole) {
            Pattern::Lines => totals.add(0, 0, along),
            Pattern::Rows => {
                totals.sets[0] = add_sums(totals.sets[0], along);
                // Rows with the same parameters go on adding to the same lanes.
                if piece.size.groups > 1 || segment.end.is_multiple_of(piece.size.sample_len()) {
                    drain_lanes(&mut self.lanes, piece.size.group, |channel, sums| {
                        totals.add_to_parameter(channel, sums)
                    });
                }
            }
            Pattern::Columns => {
                drain_lanes(&mut self.lanes, piece.size.channels(), |channel, sums| {
                    totals.add(channel / piece.size.group, channel, sums)
                })
            }
        }
    }

    #[inline(always)]
    fn finish_short(&mut self, segments: &[Segment]) {
        if self.by_element {
            return;
        }
        let is_rows = Pattern::of(self.context.piece.whole) == Pattern::Rows;
        let [plain, projected] = &self.lanes;
        let len = segments[0].valid.len();
        for (segment, (plain, projected)) in
            segments.iter().zip(plain.chunks(len).zip(projected.chunks(len)))
        {
            let mut totals = self.sums.from(&self.context, segment);
            let terms = plain
                .iter()
                .zip(projected)
                .map(|(&plain, &projected)| [plain.into(), projected.into()]);
            if is_rows {
                terms.enumerate().for_each(|(channel, sums)| totals.add(0, channel, sums));
            } else {
                totals.add(0, 0, terms.fold([0.0; 2], add_sums));
            }
        }
        self.lanes.iter_mut().for_each(|lanes| lanes.fill(0.0));
    }
}

/// Hands over each channel's sums, and zeroes the lanes.
#[inline(always)]
fn drain_lanes(lanes: &mut [&mut [f32]; 2], channels: usize, mut take: impl FnMut(usize, Sums)) {
    lanes.iter_mut().for_each(|lanes| fold_tile(lanes, channels));
    for (channel, (&plain, &projected)) in
        lanes[0].iter().zip(&*lanes[1]).take(channels).enumerate()
    {
        take(channel, [plain.into(), projected.into()]);
    }
    lanes.iter_mut().for_each(|lanes| lanes.fill(0.0));
}

#[inline(always)]
pub(super) fn piece_gradient_sums<S: Simd, T: Element>(
    simd: S,
    context: Context<'_, T>,
) -> PieceSums {
    let Context { problem, piece, affine, .. } = context;
    let by_element = affine.spread == Spread::Element;
    let parameters = if problem.sums_parameters() && !by_element { affine.len } else { 0 };
    let lanes = match Pattern::of(piece.whole) {
        _ if by_element => piece.size.len(),
        _ if has_short_segments(problem, piece) => SHORT_TILE,
        Pattern::Columns => tile_len(piece),
        Pattern::Rows if parameters > 0 => piece.size.group,
        _ => 0,
    };
    let sums =
        OpenSums { sets: Subarray::zeroed(piece.sets()), parameters: vec![[0.0; 2]; parameters] };
    let mut stores = [Vec::new(), Vec::new()];
    let mut summing = Summing {
        context,
        sums,
        by_element,
        along: [0.0; 2],
        lanes: stores.each_mut().map(|store| aligned_zeros(store, lanes, 0)),
        block: Block::default(),
    };
    walk(simd, context, &mut summing);
    summing.close()
}

impl<T> Summing<'_, T> {
    #[inline(never)]
    fn close(self) -> PieceSums {
        let (Context { problem, piece, affine, .. }, OpenSums { mut sets, parameters }) =
            (self.context, self.sums);
        if self.by_element {
            for (which, terms) in self.lanes.iter().enumerate() {
                let scaled =
                    |index: usize| f64::from(terms[index]) * f64::from(affine.values.scale[index]);
                let sums = sums_by(&problem.sets, piece, scaled).values;
                sets.values.iter_mut().zip(sums).for_each(|(set, sum)| set[which] = sum);
            }
        }
        let own = affine.spread.within(piece);
        let parameters =
            [(0, Operand::GradBias), (1, Operand::GradScale)].map(|(which, operand)| match problem
                .view(operand)
            {
                Some(view) if self.by_element => {
                    sums_by(view, &own, |index| self.lanes[which][index].into())
                }
                Some(view) => sums_by(view, &own, |index| parameters[index][which]),
                None => Subarray::default(),
            });
        PieceSums { sets, parameters }
    }
}
