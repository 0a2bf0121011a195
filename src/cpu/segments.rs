//! Walks a piece as contiguous segments, along each of which coefficients follow one pattern.

use std::borrow::Cow;
use std::ops::Range;

use super::cache::aligned_zeros;
use super::vector::{Cyclic, LANES};
use crate::geometry::{Geometry, Piece, Scope};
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

/// The length of the rows in which a columns segment is walked: whole pixels, and if that is not
/// too long, enough whole vectors to keep the loop over them busy.
pub(super) fn tile_len(piece: &Piece) -> usize {
    let (channels, pixels) = (piece.size.channels(), piece.size.outer);
    let whole_vectors = LANES >> channels.trailing_zeros().min(LANES.ilog2());
    let least = if channels * whole_vectors <= 2048 || pixels >= 128 { whole_vectors } else { 1 };
    // Setting a tile up costs as much as using it several times.
    channels
        * 256usize.div_ceil(channels).min(pixels.div_ceil(16)).next_multiple_of(least).min(pixels)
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
        // Neither an empty record nor an overflow may give a plausible result.
        let variance = moments.m2 / moments.count as f32 + problem.layer.eps;
        let rstd = if variance == f32::INFINITY { f32::NAN } else { variance.sqrt().recip() };
        let (pivot, offset) =
            if problem.centred() { (moments.pivot, moments.offset) } else { (0.0, 0.0) };
        Self {
            pivot,
            rstd,
            shift: if offset == 0.0 { 0.0 } else { -offset * rstd },
            ..Self::default()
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
        let values = match param {
            Param::Scalar(value) => vec![*value; problem.geometry.size.channels()].into(),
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

/// The coefficients of a columns segment, one for each element of a tile.
#[derive(Default)]
pub(super) struct Tile {
    values: Vec<f32>,
}

impl Tile {
    /// Lays out `N` arrays from each channel's number and statistics, aligned at index `aligned`.
    #[inline(always)]
    pub fn fill<const N: usize>(
        &mut self,
        piece: &Piece,
        sets: &[Statistics],
        aligned: usize,
        of: impl Fn(usize, &Statistics) -> [f32; N],
    ) -> [Cyclic<'_>; N] {
        let (len, size) = (tile_len(piece) + LANES, piece.size);
        let (channels, stride) = (size.channels(), len.next_multiple_of(LANES));
        let mut arrays =
            aligned_zeros(&mut self.values, N * stride, aligned).chunks_exact_mut(stride);
        let mut arrays: [&mut [f32]; N] =
            std::array::from_fn(|_| &mut arrays.next().expect("there are N")[..len]);
        let each_channels_set =
            sets[..size.groups].iter().flat_map(|set| std::iter::repeat_n(set, size.group));
        each_channels_set.enumerate().for_each(|(channel, set)| {
            arrays
                .iter_mut()
                .zip(of(channel, set))
                .for_each(|(array, value)| array[channel] = value);
        });
        arrays.map(|array| {
            repeat_start(array, channels);
            Cyclic(array)
        })
    }
}

/// Fills a slice with copies of its first `len` values.
pub(super) fn repeat_start(values: &mut [f32], mut len: usize) {
    while len < values.len() {
        let more = len.min(values.len() - len);
        values.copy_within(..more, len);
        len += more;
    }
}
