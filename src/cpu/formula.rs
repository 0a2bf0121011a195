//! The elementwise stage and the gradient sums. `shaders/parts/backward.wgsl` has the formulas.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::activation::activate_block;
use super::moments::fold_tile;
use super::segments::{
    Affine, Channels, Pattern, Segment, Statistics, Tile, for_segments, tile_len,
};
use super::tree::Stretch;
use super::vector::{Coefficient, LANES, Place, Vector};
use crate::geometry::Piece;
use crate::problem::Problem;
use crate::{Activation, Element};

/// The tensors that are read. Those that the pass lacks are empty, as is an input in place.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a, T> {
    pub input: &'a [T],
    pub residual: &'a [T],
    pub gradient: &'a [T],
}

/// The output or the input's gradient, and the residual's gradient. Those not wanted are empty.
pub(super) struct Results<'a, T> {
    pub first: &'a mut [T],
    pub second: &'a mut [T],
}

impl<T> Sources<'_, T> {
    #[inline(always)]
    pub fn part(self, range: &Range<usize>) -> Self {
        let [input, residual, gradient] = [self.input, self.residual, self.gradient]
            .map(|all| all.get(range.clone()).unwrap_or_default());
        Self { input, residual, gradient }
    }
}

impl<T> Results<'_, T> {
    #[inline(always)]
    pub fn part(&mut self, range: &Range<usize>) -> Results<'_, T> {
        Results {
            first: self.first.get_mut(range.clone()).unwrap_or_default(),
            second: self.second.get_mut(range.clone()).unwrap_or_default(),
        }
    }
}

/// What a piece is computed with.
#[derive(Clone, Copy)]
pub(super) struct Context<'a, T> {
    pub problem: &'a Problem,
    pub piece: &'a Piece,
    pub sources: Sources<'a, T>,
    /// From the piece's first set on.
    pub sets: &'a [Statistics],
    pub affine: &'a Affine<Channels<'a>>,
}

/// A stretch of elements with its coefficients.
#[derive(Clone, Copy)]
struct Span<'a, T, A, B> {
    sources: Sources<'a, T>,
    statistics: Statistics<A>,
    affine: Affine<B>,
    activation: Activation,
}

impl<T: Element, A: Coefficient, B: Coefficient> Span<'_, T, A, B> {
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn normalized<S: Simd>(&self, simd: S, place: Place, input: &[T]) -> Vector<S> {
        let Statistics { pivot, rstd, shift, .. } = self.statistics;
        (place.load(simd, input) - pivot.at(simd, place))
            .mul_add(rstd.at(simd, place), shift.at(simd, place))
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn scaled<S: Simd>(&self, place: Place, normalized: Vector<S>) -> Vector<S> {
        normalized.mul_add(
            self.affine.scale.at(normalized.simd, place),
            self.affine.bias.at(normalized.simd, place),
        )
    }

    /// Fills a block with the activations of some places, or with their slopes.
    #[inline(always)]
    fn activate<S: Simd>(
        &self,
        simd: S,
        input: &[T],
        places: Range<usize>,
        slopes: bool,
        block: &mut Block,
    ) {
        let block = &mut block[..places.len()];
        for (index, values) in places.zip(block.iter_mut()) {
            let place = Place::nth(index, input.len());
            let mut z = self.scaled(place, self.normalized(simd, place, input));
            if !self.sources.residual.is_empty() {
                z += place.load(simd, self.sources.residual);
            }
            z.store_array(values);
        }
        activate_block(simd, self.activation, slopes, block);
    }

    /// Visits each place with its gradient before the activation, and its normalized input.
    #[inline(always)]
    fn for_gradients<S: Simd>(
        &self,
        simd: S,
        block: &mut Block,
        mut visit: impl FnMut(Place, Vector<S>, Vector<S>),
    ) {
        let Sources { input, gradient, .. } = self.sources;
        let has_slope = self.activation != Activation::Identity;
        for places in blocks(input.len()) {
            if has_slope {
                self.activate(simd, input, places.clone(), true, block);
            }
            for (index, slope) in places.zip(block.iter()) {
                let place = Place::nth(index, input.len());
                let mut gradient = place.load(simd, gradient);
                if has_slope {
                    gradient *= Vector::load_array(simd, *slope);
                }
                visit(place, gradient, self.normalized(simd, place, input));
            }
        }
    }
}

type Block = [[f32; LANES]; BLOCK];
const BLOCK: usize = 16;
const EMPTY_BLOCK: Block = [[0.0; LANES]; BLOCK];

/// A span's places, a block at a time. The short block comes first, so that the two places that
/// overlap are read together before either is written.
#[inline(always)]
fn blocks(len: usize) -> impl Iterator<Item = Range<usize>> {
    let places = len.div_ceil(LANES);
    (0..places.div_ceil(BLOCK))
        .rev()
        .map(move |later| places.saturating_sub((later + 1) * BLOCK)..places - later * BLOCK)
}

/// One of the three things done with a span. Each is compiled for each pattern of coefficients.
trait Visitor<T> {
    fn visit<S: Simd, A: Coefficient, B: Coefficient>(
        &mut self,
        simd: S,
        span: Span<'_, T, A, B>,
        range: Range<usize>,
    );

    /// Called after the spans of each segment.
    fn finish(&mut self, segment: &Segment);
}

#[inline(always)]
fn walk<S: Simd, T: Element>(simd: S, context: Context<'_, T>, visitor: &mut impl Visitor<T>) {
    let Context { problem, piece, sources, sets, affine } = context;
    let activation = problem.layer.activation;
    let pattern = Pattern::of(piece.whole);
    let mut tile = Tile::default();
    for_segments(
        problem,
        piece,
        false,
        #[inline(always)]
        |segment| {
            let (range, statistics) = (segment.valid.clone(), sets[segment.set]);
            let (scale, bias) = (
                affine.scale.from(segment.sample, segment.channel),
                affine.bias.from(segment.sample, segment.channel),
            );
            match pattern {
                _ if range.is_empty() => {}
                Pattern::Lines => {
                    let affine = Affine { scale: scale[0], bias: bias[0] };
                    visitor.visit(
                        simd,
                        Span { sources: sources.part(&range), statistics, affine, activation },
                        range,
                    );
                }
                Pattern::Rows => {
                    let affine =
                        Affine { scale: &scale[..range.len()], bias: &bias[..range.len()] };
                    visitor.visit(
                        simd,
                        Span { sources: sources.part(&range), statistics, affine, activation },
                        range,
                    );
                }
                Pattern::Columns => {
                    let (statistics, affine) =
                        tile.fill(piece, &sets[segment.set..], Affine { scale, bias });
                    let len = affine.scale.len();
                    for start in range.clone().step_by(len) {
                        let row = start..range.end.min(start + len);
                        visitor.visit(
                            simd,
                            Span { sources: sources.part(&row), statistics, affine, activation },
                            row,
                        );
                    }
                }
            }
            visitor.finish(&segment);
        },
    );
}

/// Writes the output. A `PLAIN` layer has no residual and no activation, and needs no block.
struct Forward<'a, T, const PLAIN: bool>(Results<'a, T>, Block);

impl<T: Element, const PLAIN: bool> Visitor<T> for Forward<'_, T, PLAIN> {
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn visit<S: Simd, A: Coefficient, B: Coefficient>(
        &mut self,
        simd: S,
        span: Span<'_, T, A, B>,
        range: Range<usize>,
    ) {
        let (len, output) = (range.len(), &mut self.0.first[range]);
        let (input, in_place) = (span.sources.input, span.sources.input.is_empty());
        if PLAIN {
            // The last place is read first, since the one before overwrites part of it.
            let last = Place::nth((len - 1) / LANES, len);
            let last_value = span
                .scaled(last, span.normalized(simd, last, if in_place { output } else { input }));
            for index in 0..(len - 1) / LANES {
                let place = Place::whole(index);
                place.store(
                    span.scaled(
                        place,
                        span.normalized(simd, place, if in_place { output } else { input }),
                    ),
                    output,
                );
            }
            return last.store(last_value, output);
        }
        for places in blocks(len) {
            span.activate(
                simd,
                if in_place { output } else { input },
                places.clone(),
                false,
                &mut self.1,
            );
            for (index, values) in places.zip(&self.1) {
                Place::nth(index, len).store(Vector::load_array(simd, *values), output);
            }
        }
    }

    #[inline(always)]
    fn finish(&mut self, segment: &Segment) {
        self.0.zero_padding(segment);
    }
}

impl<T: Element> Results<'_, T> {
    #[inline(always)]
    fn zero_padding(&mut self, segment: &Segment) {
        if segment.valid.end < segment.end {
            let padding = self.part(&(segment.valid.end..segment.end));
            padding.first.fill(T::zeroed());
            padding.second.fill(T::zeroed());
        }
    }
}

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
pub(super) fn write_output<S: Simd, T: Element, const PLAIN: bool>(
    simd: S,
    context: Context<'_, T>,
    results: Results<'_, T>,
) {
    walk(simd, context, &mut Forward::<T, PLAIN>(results, EMPTY_BLOCK));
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
    let len = lanes[0].len();
    lanes.iter_mut().for_each(|lanes| fold_tile(lanes, channels));
    for (channel, (&plain, &projected)) in lanes[0].iter().zip(&lanes[1]).enumerate() {
        take(channel, [plain, projected]);
    }
    for lanes in lanes {
        lanes.clear();
        lanes.resize(len, 0.0);
    }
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
