//! Walks a piece as contiguous segments, along each of which coefficients follow one pattern.

use std::borrow::Cow;
use std::ops::Range;

use fearless_simd::prelude::*;

use super::vector::{LANES, Vector};
use crate::geometry::{Geometry, Piece, Scope};
use crate::moments::LEAST_VARIANCE;
use crate::problem::Problem;
use crate::{Lengths, Moments, Param};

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
    pub fn of(Geometry { size, scope }: Geometry) -> Self {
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
    /// The first element's sample and channel in the whole tensor.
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
    let (size, origin) = (piece.size, piece.origin);
    let pattern = Pattern::of(piece.whole);
    // Segments along each axis, and elements for each position that lengths count.
    let (outer, groups, lines, per_position) = match pattern {
        Pattern::Columns => (1, 1, 1, size.width()),
        Pattern::Lines if !whole_sets => (size.outer, size.groups, size.group, 1),
        _ => (size.outer, size.groups, 1, size.group),
    };
    let len = size.sample_len() / (outer * groups * lines);
    let (per_sample, per_row) = piece.whole.set_strides();
    let mut start = 0;
    for sample in 0..size.samples {
        let valid = match (&problem.layer.lengths, problem.padding) {
            (Some(Lengths::Values(lengths)), Some(padding)) => {
                let positions = lengths[origin.samples + sample] as usize * padding.positions;
                len.min(positions.saturating_sub(origin.outer + origin.inner) * per_position)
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
                        sample: origin.samples + sample,
                        channel: piece.first_channel() + group * size.group + line,
                    });
                    start += len;
                }
            }
        }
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

/// A parameter with a value for each channel, whether or not the layer gave that many.
pub(super) struct Channels<'a> {
    values: Cow<'a, [f32]>,
    sample_stride: usize,
}

impl<'a> Channels<'a> {
    pub fn new(problem: &Problem, param: &'a Param) -> Self {
        let channels = problem.geometry.size.channels();
        // A short row can then be loaded as a whole vector.
        let values = match param {
            Param::Scalar(value) => vec![*value; channels.max(LANES)].into(),
            Param::Values(values) if channels < LANES => {
                [values, &[0.0; LANES][..]].concat().into()
            }
            Param::Values(values) => values[..].into(),
            Param::Buffer(_) | Param::BufferPerSample(_) => {
                unreachable!("calls on slices refuse these")
            }
        };
        Self { values, sample_stride: problem.sample_stride(param) }
    }

    /// The values from this sample and channel on.
    #[inline(always)]
    pub fn from(&self, sample: usize, channel: usize) -> &[f32] {
        &self.values[sample * self.sample_stride + channel..]
    }
}

/// Scale and bias along a span.
#[derive(Clone, Copy)]
pub(super) struct Affine<C> {
    pub scale: C,
    pub bias: C,
}

impl Affine<Channels<'_>> {
    /// 0 unless the scale or the bias differs by sample.
    #[inline(always)]
    pub fn sample_stride(&self) -> usize {
        self.scale.sample_stride.max(self.bias.sample_stride)
    }

    /// Whether the piece's scales can be multiplied by any `rstd` without leaving `f32`'s range.
    #[inline(always)]
    pub fn may_fold(&self, piece: &Piece) -> bool {
        let len = (piece.size.samples - 1) * self.scale.sample_stride + piece.size.channels();
        let scales = &self.scale.from(piece.origin.samples, piece.first_channel())[..len];
        let is_moderate = |scale: f32| (scale == 0.0) | (1e-15..1e15).contains(&scale.abs());
        scales.iter().fold(true, |all, &scale| all & is_moderate(scale))
    }

    /// The values from a segment's first channel on.
    #[inline(always)]
    pub fn from(&self, segment: &Segment) -> Affine<&[f32]> {
        let Segment { sample, channel, .. } = *segment;
        Affine { scale: self.scale.from(sample, channel), bias: self.bias.from(sample, channel) }
    }
}
