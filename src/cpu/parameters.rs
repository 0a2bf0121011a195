//! Lays out a piece's scale and bias as the kernels read them, and sums their gradients.

use std::borrow::Cow;

use fearless_simd::Level;

use super::arrays::{Array, runs};
use super::segments::{Affine, Pattern, Segment};
use super::tree::Subarray;
use super::vector::{LANES, dispatch};
use crate::geometry::{Part, Piece};
use crate::host_arrays::HostArrays;
use crate::problem::Problem;
use crate::view::View;
use crate::{DType, Operand};

/// Up to this many values are widened once, not for each piece.
const WIDENED_ONCE: usize = 1 << 16;

/// A parameter, wherever it is kept.
pub(super) struct Parameter<'a> {
    /// In `f32`, unless they are too many to widen.
    values: Cow<'a, [f32]>,
    given: Option<Array<'a>>,
    view: &'a View,
    is_scalar: bool,
    /// Still to be added to each value.
    offset: f32,
}

impl<'a> Parameter<'a> {
    pub fn new(problem: &'a Problem, arrays: &'a HostArrays, operand: Operand) -> Option<Self> {
        let (_, param) = problem.layer.params().find(|param| param.0 == operand)?;
        let offset = if operand == Operand::Scale { problem.layer.scale_offset } else { 0.0 };
        let Some(view) = problem.view(operand) else {
            // A piece borrows one for each of its channels. Statistics alone need none.
            let len = if operand == Operand::BroadcastAddend {
                1
            } else {
                problem.geometry.size.channels().max(LANES)
            };
            let values = vec![param.on_host().first().unwrap_or(&0.0) + offset; len].into();
            return Some(Self {
                values,
                given: None,
                view: &View::CONSTANT,
                is_scalar: true,
                offset: 0.0,
            });
        };
        let (bytes, is_small) = (arrays.bytes(operand), view.extent <= WIDENED_ONCE);
        let (values, given) = match param.dtype_in_buffer() {
            None => (param.on_host().into(), None),
            Some(DType::F32) => (arrays.elements(operand).into(), None),
            Some(dtype) if is_small => {
                (dtype.widen(&bytes[..view.extent * dtype.size()]).into(), None)
            }
            Some(dtype) => (Cow::default(), Some(Array::shared(bytes, dtype, view))),
        };
        let mut parameter = Self { values, given, view, is_scalar: false, offset };
        if is_small && offset != 0.0 {
            parameter.values =
                parameter.values[..view.extent].iter().map(|value| value + offset).collect();
            parameter.offset = 0.0;
        }
        Some(parameter)
    }

    pub fn array(&self) -> Array<'_> {
        self.given.unwrap_or(Array::shared(
            bytemuck::cast_slice(&self.values),
            DType::F32,
            self.view,
        ))
    }

    /// Its value for each element of a box, and maybe more after them.
    pub fn values_in(&self, level: Level, piece: &Piece, spare: usize) -> Cow<'_, [f32]> {
        let (len, addresses) = (piece.size.len(), self.view.addresses(piece));
        let is_in_order = || {
            runs(self.view, piece)
                .next()
                .is_some_and(|(own, _, stride)| own.len() == len && stride == 1)
        };
        let is_ready = self.offset == 0.0 && addresses.start + len + spare <= self.values.len();
        if is_ready && (self.is_scalar || is_in_order()) {
            return self.values[addresses.start..].into();
        }
        let mut values = vec![self.offset; len + spare];
        dispatch!(level, simd => self.array().gather(simd, piece, self.offset != 0.0, &mut values));
        values.into()
    }
}

/// What a piece has one scale and bias for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spread {
    Channel {
        by_sample: bool,
    },
    /// A step along `outer`, in the forward pass down wide columns.
    Row,
    Element,
}

impl Spread {
    fn of(problem: &Problem, piece: &Piece) -> Self {
        let mut varies = [false; 5];
        let operands = [Operand::Scale, Operand::Bias, Operand::GradScale, Operand::GradBias];
        for view in operands.into_iter().filter_map(|operand| problem.view(operand)) {
            for dim in (0..piece.whole.rank).filter(|&dim| piece.dims[dim] > 1) {
                varies[piece.whole.parts[dim] as usize] |= view.strides[dim] != 0;
            }
        }
        let has_wide_columns =
            Pattern::of(piece.whole) == Pattern::Columns && piece.size.channels() >= 4 * LANES;
        match varies {
            [by_sample, false, _, _, false] => Self::Channel { by_sample },
            [_, _, false, false, _] if has_wide_columns && !problem.is_backward() => Self::Row,
            _ => Self::Element,
        }
    }

    /// The box that has one element for each value.
    pub fn within<'a>(self, piece: &Piece<'a>) -> Piece<'a> {
        piece.along(|part| match (self, part) {
            (Self::Channel { by_sample }, Part::Samples) => by_sample,
            (Self::Channel { .. }, _) => matches!(part, Part::Groups | Part::Group),
            (Self::Row, _) => matches!(part, Part::Samples | Part::Outer),
            (Self::Element, _) => true,
        })
    }
}

/// A piece's scale and bias.
pub(super) struct PieceAffine<'a> {
    pub values: Affine<Cow<'a, [f32]>>,
    pub spread: Spread,
    /// How many of the values belong to the piece.
    pub len: usize,
    pub sample_stride: usize,
}

impl Affine<Parameter<'_>> {
    pub fn of(&self, level: Level, problem: &Problem, piece: &Piece) -> PieceAffine<'_> {
        let spread = Spread::of(problem, piece);
        let own = spread.within(piece);
        // Short rows and tiles are loaded in whole vectors.
        let spare = if spread == Spread::Element {
            LANES
        } else {
            LANES.saturating_sub(own.size.channels())
        };
        let [scale, bias] =
            [&self.scale, &self.bias].map(|values| values.values_in(level, &own, spare));
        let sample_stride = if own.size.samples > 1 { own.size.sample_len() } else { 0 };
        PieceAffine { values: Affine { scale, bias }, spread, len: own.size.len(), sample_stride }
    }
}

impl PieceAffine<'_> {
    /// Whether the scales can be multiplied by any `rstd` without leaving `f32`'s range.
    #[inline(always)]
    pub fn may_fold(&self) -> bool {
        let is_moderate = |scale: f32| (scale == 0.0) | (1e-15..1e15).contains(&scale.abs());
        matches!(self.spread, Spread::Channel { .. })
            && self.values.scale[..self.len]
                .iter()
                .fold(true, |all, &scale| all & is_moderate(scale))
    }

    /// Where a segment's first element has its values.
    #[inline(always)]
    pub fn index(&self, segment: &Segment) -> usize {
        match self.spread {
            Spread::Channel { .. } => segment.sample * self.sample_stride + segment.channel,
            Spread::Row => segment.sample * self.sample_stride,
            Spread::Element => segment.valid.start,
        }
    }

    #[inline(always)]
    pub fn from(&self, index: usize) -> Affine<&[f32]> {
        Affine { scale: &self.values.scale[index..], bias: &self.values.bias[index..] }
    }
}

/// Adds up a term for each element of a box, by the element's address in a view.
pub(super) fn sums_by(view: &View, piece: &Piece, term: impl Fn(usize) -> f64) -> Subarray<f64> {
    let mut sums = Subarray::zeroed(view.addresses(piece));
    for (own, address, stride) in runs(view, piece) {
        let sums = &mut sums.values[address - sums.first..];
        match stride {
            0 => sums[0] += own.map(&term).sum::<f64>(),
            1 => sums.iter_mut().zip(own).for_each(|(sum, index)| *sum += term(index)),
            _ => sums
                .iter_mut()
                .step_by(stride)
                .zip(own)
                .for_each(|(sum, index)| *sum += term(index)),
        }
    }
    sums
}
