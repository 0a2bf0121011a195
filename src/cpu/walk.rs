//! Hands each span of a piece, with its coefficients, to the forward or the backward pass.

use std::ops::{Add, Mul, Range};

use fearless_simd::prelude::*;

use super::segments::{Affine, Pattern, Segment, Statistics, for_segments, has_short_segments};
use super::spans::{Context, Span};
use super::tile::{ARRAYS, SHORT_TILE, Tile};
use super::vector::{Coefficient, Cyclic, LANES, Place, Vector};
use crate::Element;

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

    /// Called instead of `finish` after a span of several short segments, which have no padding.
    #[inline(always)]
    fn finish_short(&mut self, _: &[Segment]) {}
}

#[inline(always)]
pub(super) fn walk<S: Simd, T: Element, V: Visitor<T>>(
    simd: S,
    context: Context<'_, T>,
    visitor: &mut V,
) {
    let Context { problem, piece, sources, sets, affine, .. } = context;
    if has_short_segments(problem, piece) {
        return walk_short(simd, context, visitor);
    }
    let (activation, pattern) = (problem.layer.activation, Pattern::of(piece.whole));
    let folds = V::FOLDS && pattern == Pattern::Columns && affine.may_fold(piece);
    let mut tile = Tile::new(folds);
    for_segments(
        problem,
        piece,
        false,
        #[inline(always)]
        |segment| {
            let (range, statistics) = (segment.valid.clone(), sets[segment.set]);
            let Affine { scale, bias } = affine.from(&segment);
            let sources = sources.part(&range);
            match pattern {
                _ if range.is_empty() => {}
                Pattern::Lines => {
                    let affine = Affine { scale: scale[0], bias: bias[0] };
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, range);
                }
                Pattern::Rows => {
                    let affine =
                        Affine { scale: &scale[..range.len()], bias: &bias[..range.len()] };
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, range);
                }
                Pattern::Columns => {
                    let of = |channel: usize, set| {
                        tiled(set, Affine { scale: scale[channel], bias: bias[channel] }, folds)
                    };
                    let arrays =
                        tile.fill(piece, &sets[segment.set..], visitor.aligned_start(&range), of);
                    visit_tiles(simd, &context, visitor, arrays, range);
                }
            }
            visitor.finish(&segment);
        },
    );
}

/// Segments shorter than a vector are joined into spans with coefficients for each element.
#[inline(always)]
fn walk_short<S: Simd, T: Element, V: Visitor<T>>(
    simd: S,
    context: Context<'_, T>,
    visitor: &mut V,
) {
    let Context { problem, piece, sets, affine, .. } = context;
    let is_rows = Pattern::of(piece.whole) == Pattern::Rows;
    let folds = V::FOLDS && affine.may_fold(piece);
    let mut tile = Tile::new(folds);
    let (mut arrays, mut start) = (tile.arrays(SHORT_TILE + LANES, 0), 0);
    let mut segments = Vec::new();
    for_segments(
        problem,
        piece,
        false,
        #[inline(always)]
        |segment| {
            let Affine { scale, bias } = affine.from(&segment);
            let first = Place::nth(0, LANES);
            let affine = if is_rows {
                Affine { scale: first.load(simd, scale), bias: first.load(simd, bias) }
            } else {
                Affine { scale: Vector::splat(simd, scale[0]), bias: Vector::splat(simd, bias[0]) }
            };
            // The next segment overwrites the lanes that are too many.
            let (at, end) = (segment.valid.start - start, segment.end);
            let values = tiled(sets[segment.set].splat(simd), affine, folds);
            for (array, value) in arrays.iter_mut().zip(values).take(Tile::used(folds)) {
                value.store_slice(&mut array[at..at + LANES]);
            }
            segments.push(segment);
            if end - start + LANES > SHORT_TILE || end == piece.size.len() {
                let filled = arrays
                    .each_ref()
                    .map(|array| Cyclic(array.get(..end - start + LANES).unwrap_or_default()));
                visit_tiles(simd, &context, visitor, filled, start..end);
                visitor.finish_short(&segments);
                segments.clear();
                start = end;
            }
        },
    );
}

/// What goes into the arrays of a tile. Folded, only the first three matter.
#[inline(always)]
fn tiled<C>(set: Statistics<C>, Affine { scale, bias }: Affine<C>, folds: bool) -> [C; ARRAYS]
where
    C: Copy + Add<Output = C> + Mul<Output = C>,
{
    let Statistics { pivot, rstd, shift, mean_gradient, mean_projection } = set;
    let (rstd, shift) = if folds { (rstd * scale, shift * scale + bias) } else { (rstd, shift) };
    [pivot, rstd, shift, mean_gradient, mean_projection, scale, bias]
}

/// Not inlined, so that its two callers share one copy of the visitor.
#[inline(never)]
fn visit_tiles<S: Simd, T: Element, V: Visitor<T>>(
    simd: S,
    context: &Context<'_, T>,
    visitor: &mut V,
    [pivot, rstd, shift, mean_gradient, mean_projection, scale, bias]: [Cyclic; ARRAYS],
    range: Range<usize>,
) {
    let statistics = Statistics { pivot, rstd, shift, mean_gradient, mean_projection };
    let activation = context.problem.layer.activation;
    let len = pivot.0.len() - LANES;
    let len = if V::CYCLES && len.is_multiple_of(LANES) { range.len() } else { len };
    simd.vectorize(
        #[inline(always)]
        || {
            for start in range.clone().step_by(len) {
                let tile = start..range.end.min(start + len);
                let sources = context.sources.part(&tile);
                if V::FOLDS && scale.0.is_empty() {
                    let affine = Affine { scale: 1.0, bias: 0.0 };
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, tile);
                } else {
                    let affine = Affine { scale, bias };
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, tile);
                }
            }
        },
    );
}
