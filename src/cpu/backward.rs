//! The backward pass over a piece. `shaders/parts/backward.wgsl` has the formulas.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::moments::fold_tile;
use super::segments::{Pattern, Segment, Statistics, tile_len};
use super::spans::{Block, Context, EMPTY_BLOCK, Results, Span, Visitor, walk};
use super::tree::Stretch;
use super::vector::{Coefficient, Vector};
use crate::Element;
use crate::problem::Problem;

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
        &mut Backward { results, frozen: context.problem.frozen(), block: EMPTY_BLOCK },
    );
}

/// The sum of a gradient, and of that gradient times the normalized input.
pub(super) type Sums = [f32; 2];

pub(super) fn add_sums(a: Sums, b: Sums) -> Sums {
    [a[0] + b[0], a[1] + b[1]]
}

/// Sums for each set, of the scaled gradient, and for each parameter, of the unscaled one.
#[derive(Default)]
pub(super) struct GradientSums {
    pub sets: Stretch<Sums>,
    pub parameters: Stretch<Sums>,
}

/// How the index of a parameter's sums grows with the sample: 0 unless some parameter differs by it.
pub(super) fn parameter_stride(problem: &Problem) -> usize {
    problem.sample_stride(&problem.layer.scale).max(problem.sample_stride(&problem.layer.bias))
}

struct Summing<'a, T> {
    context: Context<'a, T>,
    sums: GradientSums,
    /// Over the segment so far: of the scaled gradient in rows, and of the unscaled one in lines.
    along: Sums,
    /// For each lane, of the unscaled gradient. Empty if it is not needed.
    lanes: [Vec<f32>; 2],
    block: Block,
}

impl<T: Element> Visitor<T> for Summing<'_, T> {
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn visit<S: Simd, A: Coefficient, B: Coefficient>(
        &mut self,
        simd: S,
        span: Span<'_, T, A, B>,
        _: Range<usize>,
    ) {
        let pattern = Pattern::of(self.context.piece.whole);
        let mut along = [Vector::splat(simd, 0.0); 2];
        let [plain, projected] = &mut self.lanes;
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
            },
        );
        if pattern != Pattern::Columns {
            self.along = [along[0].reduce_sum(), along[1].reduce_sum()];
        }
    }

    #[inline(always)]
    fn finish(&mut self, segment: &Segment) {
        let Context { problem, piece, affine, .. } = self.context;
        let GradientSums { sets, parameters } = &mut self.sums;
        let scale = affine.scale.from(segment.sample, segment.channel);
        let first = segment.sample * parameter_stride(problem) + segment.channel - parameters.first;
        let (sets, parameters) = (
            &mut sets.values[segment.set..],
            parameters.values.get_mut(first..).unwrap_or_default(),
        );
        let along = std::mem::take(&mut self.along);
        match Pattern::of(piece.whole) {
            Pattern::Lines => {
                sets[0] = add_sums(sets[0], along.map(|sum| sum * scale[0]));
                parameters.iter_mut().take(1).for_each(|sums| *sums = add_sums(*sums, along));
            }
            Pattern::Rows => {
                sets[0] = add_sums(sets[0], along);
                // Rows with the same parameters go on adding to the same lanes.
                let continues =
                    piece.size.groups == 1 && !segment.end.is_multiple_of(piece.size.sample_len());
                if !continues {
                    drain_lanes(&mut self.lanes, piece.size.group, |channel, sums| {
                        parameters[channel] = add_sums(parameters[channel], sums)
                    });
                }
            }
            Pattern::Columns => {
                drain_lanes(&mut self.lanes, piece.size.channels(), |channel, sums| {
                    let set = &mut sets[channel / piece.size.group];
                    *set = add_sums(*set, sums.map(|sum| sum * scale[channel]));
                    if let Some(parameter) = parameters.get_mut(channel) {
                        *parameter = add_sums(*parameter, sums);
                    }
                })
            }
        }
    }
}

/// Hands over each channel's sums, and zeroes the lanes.
#[inline(always)]
fn drain_lanes(lanes: &mut [Vec<f32>; 2], channels: usize, mut take: impl FnMut(usize, Sums)) {
    lanes.iter_mut().for_each(|lanes| fold_tile(lanes, channels));
    for (channel, (&plain, &projected)) in lanes[0].iter().zip(&lanes[1]).take(channels).enumerate()
    {
        take(channel, [plain, projected]);
    }
    lanes.iter_mut().for_each(|lanes| lanes.fill(0.0));
}

#[inline(always)]
pub(super) fn piece_gradient_sums<S: Simd, T: Element>(
    simd: S,
    context: Context<'_, T>,
) -> GradientSums {
    let Context { problem, piece, .. } = context;
    let stride = parameter_stride(problem);
    let first = piece.origin.samples * stride + piece.first_channel();
    let parameters = if problem.sums_parameters() {
        (piece.size.samples - 1) * stride + piece.size.channels()
    } else {
        0
    };
    let lanes = match Pattern::of(piece.whole) {
        Pattern::Columns => tile_len(piece),
        Pattern::Rows if parameters > 0 => piece.size.group,
        _ => 0,
    };
    let sums = GradientSums {
        sets: Stretch::zeroed(piece.sets()),
        parameters: Stretch::zeroed(first..first + parameters),
    };
    let mut summing = Summing {
        context,
        sums,
        along: [0.0; 2],
        lanes: [vec![0.0; lanes], vec![0.0; lanes]],
        block: EMPTY_BLOCK,
    };
    walk(simd, context, &mut summing);
    summing.sums
}
