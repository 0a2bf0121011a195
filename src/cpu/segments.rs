//! Walks a piece as contiguous segments, along each of which coefficients follow one pattern.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::vector::{LANES, Vector};
use crate::geometry::{Geometry, Part, Piece, Scope};
use crate::layer::Measure;
use crate::moments::LEAST_VARIANCE;
use crate::problem::Problem;
use crate::{Lengths, Moments};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pattern {
    /// A segment is one channel's positions: statistics and parameters are both constant.
    Lines,
    /// A segment is one set: statistics are constant, and parameters change with each element.
    Rows,
    /// A segment is one sample, channels last: both change with each element, and repeat.
    Columns,
}

impl Pattern {
    pub fn of(&Geometry { size, scope, .. }: &Geometry) -> Self {
        match size.inner {
            1 if scope != Scope::Row && (size.outer > 1 || size.group == 1) => Self::Columns,
            1 => Self::Rows,
            _ => Self::Lines,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Segment {
    /// Elements, counted from the piece's start. Those from `valid.end` to `end` are padding.
    pub valid: Range<usize>,
    pub end: usize,
    /// The first element's set, counted from the piece's first.
    pub set: usize,
    /// The first element's sample and channel, counted from the piece's first.
    pub sample: usize,
    pub channel: usize,
}

/// Visits a piece's segments in order. `whole_sets` joins the lines of each set, which only a pass
/// with no parameters and no padding can do.
#[inline(always)]
pub(super) fn for_segments(
    problem: &Problem,
    piece: &Piece,
    whole_sets: bool,
    mut visit: impl FnMut(Segment),
) {
    let size = piece.size;
    let pattern = Pattern::of(piece.whole);
    // Segments along each axis, and elements for each position that lengths count.
    let (outer, groups, lines, per_position) = match pattern {
        Pattern::Columns => (1, 1, 1, size.width()),
        Pattern::Lines if !whole_sets => (size.outer, size.groups, size.group, 1),
        _ => (size.outer, size.groups, 1, size.group),
    };
    let len = size.sample_len() / (outer * groups * lines);
    let (per_sample, per_row) = set_strides(piece);
    let mut start = 0;
    for sample in 0..size.samples {
        let valid = match (&problem.layer.lengths, &problem.padding) {
            (Some(Lengths::Values(lengths)), Some(padding)) => {
                let positions =
                    lengths[piece.origin(Part::Samples) + sample] as usize * padding.per_position;
                let before = piece.origin(Part::Outer) + piece.origin(Part::Inner);
                len.min(positions.saturating_sub(before) * per_position)
            }
            _ => len,
        };
        for row in 0..outer {
            for group in 0..groups {
                for line in 0..lines {
                    visit(Segment {
                        valid: start..start + valid,
                        end: start + len,
                        set: sample * per_sample + row * per_row + group,
                        sample,
                        channel: group * size.group + line,
                    });
                    start += len;
                }
            }
        }
    }
}

/// How far a step along `samples`, and one along `outer`, moves among the sets.
#[inline(always)]
pub(super) fn set_strides(piece: &Piece) -> (usize, usize) {
    match piece.whole.scope {
        Scope::Row => (piece.size.outer * piece.size.groups, piece.size.groups),
        Scope::Sample => (piece.size.groups, 0),
        Scope::Batch => (0, 0),
    }
}

/// Whether the piece's segments are shorter than a vector, and can be walked many at a time.
pub(super) fn has_short_segments(problem: &Problem, piece: &Piece) -> bool {
    let len = match Pattern::of(piece.whole) {
        Pattern::Lines => piece.size.inner,
        Pattern::Rows => piece.size.group,
        Pattern::Columns => return false,
    };
    len < LANES && problem.padding.is_none()
}

/// What is known of a set: the normalized value is `(x - pivot) * rstd + shift`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Statistics<C = f32> {
    pub pivot: C,
    pub rstd: C,
    pub shift: C,
    /// Backward: the means of the scaled gradient, and of that times the normalized value.
    pub mean_gradient: C,
    pub mean_projection: C,
}

impl Statistics {
    #[inline]
    pub fn new(moments: Moments, problem: &Problem) -> Self {
        if problem.measure() == Measure::Length {
            let is_lost =
                !(LEAST_VARIANCE..f32::INFINITY).contains(&moments.m2) || moments.count == 0;
            let length = if is_lost { f32::NAN } else { moments.m2.sqrt() };
            let divisor = if is_clamped(moments, problem) { problem.layer.eps } else { length };
            return Self { rstd: divisor.recip(), ..Self::default() };
        }
        // Neither an empty record nor a variance out of range may give a plausible result.
        let variance = moments.m2 / moments.count as f32 + problem.layer.eps;
        let is_exact = problem.frozen() || (moments.m2 == 0.0 && problem.layer.eps > 0.0);
        let is_lost = variance == f32::INFINITY || (variance < LEAST_VARIANCE && !is_exact);
        let rstd = if is_lost { f32::NAN } else { variance.sqrt().recip() };
        let (pivot, offset) =
            if problem.centred() { (moments.pivot, moments.offset) } else { (0.0, 0.0) };
        Self {
            pivot,
            rstd,
            shift: if offset == 0.0 { 0.0 } else { -offset * rstd },
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn splat<S: Simd>(self, simd: S) -> Statistics<Vector<S>> {
        Statistics {
            pivot: Vector::splat(simd, self.pivot),
            rstd: Vector::splat(simd, self.rstd),
            shift: Vector::splat(simd, self.shift),
            mean_gradient: Vector::splat(simd, self.mean_gradient),
            mean_projection: Vector::splat(simd, self.mean_projection),
        }
    }
}

/// Whether L2 normalization divides by epsilon, because the set is known to be shorter.
#[inline]
pub(super) fn is_clamped(moments: Moments, problem: &Problem) -> bool {
    let eps = f64::from(problem.layer.eps);
    let is_known = moments.m2 == 0.0 || !problem.has_tiny_eps();
    moments.count > 0 && f64::from(moments.m2) < eps * eps && is_known
}

/// Scale and bias along a span.
#[derive(Clone, Copy)]
pub(super) struct Affine<C> {
    pub scale: C,
    pub bias: C,
}
