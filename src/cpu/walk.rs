//! Hands each span of a piece, with its coefficients, to the forward or the backward pass.

use std::ops::{Add, Mul, Range};

use fearless_simd::prelude::*;

use super::parameters::Spread;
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
    let folds = V::FOLDS && pattern == Pattern::Columns && affine.may_fold();
    let is_tiled = matches!(affine.spread, Spread::Channel { .. });
    let mut tile = Tile::new(folds);
    for_segments(
        problem,
        piece,
        false,
        #[inline(always)]
        |segment| {
            let (range, statistics) = (segment.valid.clone(), sets[segment.set]);
            let first = affine.index(&segment);
            let Affine { scale, bias } = affine.from(first);
            let sources = sources.part(&range);
            match pattern {
                _ if range.is_empty() => {}
                Pattern::Lines if affine.spread != Spread::Element => {
                    let affine = Affine { scale: scale[0], bias: bias[0] };
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, range);
                }
                Pattern::Lines | Pattern::Rows => {
                    let affine =
                        Affine { scale: &scale[..range.len()], bias: &bias[..range.len()] };
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, range);
                }
                Pattern::Columns => {
                    let of = |channel: usize, set| {
                        let own = if is_tiled { channel } else { 0 };
                        tiled(set, Affine { scale: scale[own], bias: bias[own] }, folds)
                    };
                    let arrays =
                        tile.fill(piece, &sets[segment.set..], visitor.aligned_start(&range), of);
                    visit_tiles(
                        simd,
                        &context,
                        visitor,
                        arrays,
                        range,
                        (!is_tiled).then_some(first),
                    );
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
    let varies = Pattern::of(piece.whole) == Pattern::Rows || affine.spread == Spread::Element;
    let folds = V::FOLDS && affine.may_fold();
    let mut tile = Tile::new(folds);
    let (mut arrays, mut start) = (tile.arrays(SHORT_TILE + LANES, 0), 0);
    let mut segments = Vec::new();
    for_segments(
        problem,
        piece,
        false,
        #[inline(always)]
        |segment| {
            let Affine { scale, bias } = affine.from(affine.index(&segment));
            let first = Place::nth(0, LANES);
            let affine = if varies {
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
                visit_tiles(simd, &context, visitor, filled, start..end, None);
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

/// Where the tile lacks the scale and the bias, they are the piece's from index `untiled` on.
///
/// Not inlined, so that its two callers share one copy of the visitor.
#[inline(never)]
fn visit_tiles<S: Simd, T: Element, V: Visitor<T>>(
    simd: S,
    context: &Context<'_, T>,
    visitor: &mut V,
    [pivot, rstd, shift, mean_gradient, mean_projection, scale, bias]: [Cyclic; ARRAYS],
    range: Range<usize>,
    untiled: Option<usize>,
) {
    let statistics = Statistics { pivot, rstd, shift, mean_gradient, mean_projection };
    let activation = context.problem.layer.activation;
    let len = pivot.0.len() - LANES;
    let by_row = V::FOLDS && context.affine.spread == Spread::Row;
    let len = match untiled {
        Some(_) if by_row => context.piece.size.width(),
        None if V::CYCLES && len.is_multiple_of(LANES) => range.len(),
        _ => len,
    };
    simd.vectorize(
        #[inline(always)]
        || {
            for start in range.clone().step_by(len) {
                let tile = start..range.end.min(start + len);
                let sources = context.sources.part(&tile);
                let passed = start - range.start;
                let own = untiled.map(|first| {
                    context.affine.from(first + if by_row { passed / len } else { passed })
                });
                if V::FOLDS && (by_row || scale.0.is_empty()) {
                    let affine = own.map_or(Affine { scale: 1.0, bias: 0.0 }, |own| Affine {
                        scale: own.scale[0],
                        bias: own.bias[0],
                    });
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, tile);
                } else {
                    let affine = own.map_or(Affine { scale, bias }, |own| Affine {
                        scale: Cyclic(own.scale),
                        bias: Cyclic(own.bias),
                    });
                    visitor.visit(simd, Span { sources, statistics, affine, activation }, tile);
                }
            }
        },
    );
}
