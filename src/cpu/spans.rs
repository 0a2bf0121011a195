//! Hands each span of a piece, with its coefficients, to the forward or the backward pass.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::activation::activate_block;
use super::segments::{Affine, Channels, Pattern, Segment, Statistics, Tile, for_segments};
use super::vector::{Coefficient, Cyclic, LANES, Place, Vector};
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
    /// If the tensor is larger than the cache, how many bytes ahead the next input to fetch lies.
    pub streaming: Option<usize>,
}

/// A stretch of elements with its coefficients.
#[derive(Clone, Copy)]
pub(super) struct Span<'a, T, A, B> {
    pub sources: Sources<'a, T>,
    pub statistics: Statistics<A>,
    pub affine: Affine<B>,
    pub activation: Activation,
}

impl<T: Element, A: Coefficient, B: Coefficient> Span<'_, T, A, B> {
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn normalized<S: Simd>(&self, simd: S, place: Place, input: &[T]) -> Vector<S> {
        let Statistics { pivot, rstd, shift, .. } = self.statistics;
        (place.load(simd, input) - pivot.at(simd, place))
            .mul_add(rstd.at(simd, place), shift.at(simd, place))
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn scaled<S: Simd>(&self, place: Place, normalized: Vector<S>) -> Vector<S> {
        normalized.mul_add(
            self.affine.scale.at(normalized.simd, place),
            self.affine.bias.at(normalized.simd, place),
        )
    }

    /// Fills a block with the activations of some places, or with their slopes.
    #[inline(always)]
    pub fn activate<S: Simd>(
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
    pub fn for_gradients<S: Simd>(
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

pub(super) type Block = [[f32; LANES]; BLOCK];
const BLOCK: usize = 16;
pub(super) const EMPTY_BLOCK: Block = [[0.0; LANES]; BLOCK];

/// A span's places, a block at a time. The short block comes first, so that the two places that
/// overlap are read together before either is written.
#[inline(always)]
pub(super) fn blocks(len: usize) -> impl Iterator<Item = Range<usize>> {
    let places = len.div_ceil(LANES);
    (0..places.div_ceil(BLOCK))
        .rev()
        .map(move |later| places.saturating_sub((later + 1) * BLOCK)..places - later * BLOCK)
}

/// One of the three things done with a span. Each is compiled for each pattern of coefficients.
pub(super) trait Visitor<T> {
    /// Whether it needs only the scaled value, so that scale and bias can join the statistics.
    const FOLDS: bool = false;
    /// Whether it takes a columns segment as one span, where tiles are whole vectors.
    const CYCLES: bool = false;

    /// The first element of a range at which vectors are best aligned.
    #[inline(always)]
    fn aligned_start(&self, _: &Range<usize>) -> usize {
        0
    }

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
pub(super) fn walk<S: Simd, T: Element, V: Visitor<T>>(
    simd: S,
    context: Context<'_, T>,
    visitor: &mut V,
) {
    let Context { problem, piece, sources, sets, affine, .. } = context;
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
                Pattern::Columns if V::FOLDS => {
                    let [pivot, rstd, shift] = tile.fill(
                        piece,
                        &sets[segment.set..],
                        visitor.aligned_start(&range),
                        |channel, set| {
                            [
                                set.pivot,
                                set.rstd * scale[channel],
                                set.shift * scale[channel] + bias[channel],
                            ]
                        },
                    );
                    let statistics = Statistics { pivot, rstd, shift, ..Statistics::default() };
                    let span = Span {
                        sources,
                        statistics,
                        affine: Affine { scale: 1.0, bias: 0.0 },
                        activation,
                    };
                    visit_tiles(simd, visitor, span, range);
                }
                Pattern::Columns => {
                    let [pivot, rstd, shift, mean_gradient, mean_projection, scale, bias] = tile
                        .fill(
                            piece,
                            &sets[segment.set..],
                            visitor.aligned_start(&range),
                            |channel, set| {
                                [
                                    set.pivot,
                                    set.rstd,
                                    set.shift,
                                    set.mean_gradient,
                                    set.mean_projection,
                                    scale[channel],
                                    bias[channel],
                                ]
                            },
                        );
                    let statistics =
                        Statistics { pivot, rstd, shift, mean_gradient, mean_projection };
                    visit_tiles(
                        simd,
                        visitor,
                        Span { sources, statistics, affine: Affine { scale, bias }, activation },
                        range,
                    );
                }
            }
            visitor.finish(&segment);
        },
    );
}

#[inline(always)]
fn visit_tiles<S: Simd, T: Element, B: Coefficient, V: Visitor<T>>(
    simd: S,
    visitor: &mut V,
    span: Span<'_, T, Cyclic, B>,
    range: Range<usize>,
) {
    let len = span.statistics.pivot.0.len() - LANES;
    let len = if V::CYCLES && len.is_multiple_of(LANES) { range.len() } else { len };
    for start in range.clone().step_by(len) {
        let tile = start..range.end.min(start + len);
        visitor.visit(simd, Span { sources: span.sources.part(&tile), ..span }, tile);
    }
}

impl<T: Element> Results<'_, T> {
    #[inline(always)]
    pub fn zero_padding(&mut self, segment: &Segment) {
        if segment.valid.end < segment.end {
            let padding = self.part(&(segment.valid.end..segment.end));
            padding.first.fill(T::zeroed());
            padding.second.fill(T::zeroed());
        }
    }
}
