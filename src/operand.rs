//! The arrays that take part in a pass.

use smallvec::SmallVec;

use crate::geometry::Geometry;
use crate::pixels::Pixels;
use crate::view::View;
use crate::{DType, Error, Result};

macro_rules! operands {
    ($($variant:ident $name:literal),* $(,)?) => {
        /// Names one of a pass's arrays.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Operand {
            $(#[doc = concat!("`", $name, "`")] $variant),*
        }

        impl Operand {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name of its method on [`Buffers`](crate::Buffers).
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

operands! {
    Input "input", Residual "residual", Output "output", GradOutput "grad_output",
    GradInput "grad_input", GradResidual "grad_residual", Scale "scale", Bias "bias", Mean "mean",
    Var "var", Lengths "lengths", Statistics "statistics", RunningMean "running_mean",
    RunningVar "running_var", GradScale "grad_scale", GradBias "grad_bias", Scratch "scratch",
    GradientSums "gradient_sums", Constants "constants", Addend "addend", Sum "sum", GradSum "grad_sum",
    GradAddend "grad_addend", BroadcastAddend "broadcast_addend",
    GradBroadcastAddend "grad_broadcast_addend", RunningStatistics "running_statistics",
}

impl Operand {
    pub(crate) const COUNT: usize = Self::ALL.len();

    /// Whether this result may be the same array as that operand, because each element of that is read
    /// before this one's is written.
    fn may_overwrite(self, read: Self) -> bool {
        use Operand::{
            Addend, GradAddend, GradInput, GradOutput, GradSum, Input, Output, Residual, Sum,
        };
        matches!(
            (self, read),
            (Output, Input | Addend | Residual)
                | (Sum, Input | Addend)
                | (GradInput | GradAddend, GradOutput | GradSum)
        )
    }

    /// Whether it has the input's shape.
    #[inline]
    pub fn is_tensor(self) -> bool {
        self == Self::Input || self.follows().is_some()
    }

    /// The tensor whose type this one has, unless it is given its own.
    #[inline]
    pub(crate) fn follows(self) -> Option<Self> {
        Some(match self {
            Self::Output | Self::Addend | Self::GradInput => Self::Input,
            Self::Residual | Self::GradOutput => Self::Output,
            Self::Sum | Self::GradAddend => Self::Addend,
            Self::GradResidual => Self::Residual,
            Self::GradSum => Self::Sum,
            _ => return None,
        })
    }
}

impl std::fmt::Display for Operand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// What a pass does with an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads it.
    Read,
    /// It overwrites every element.
    Write,
    /// It reads it and then writes it.
    Update,
}

/// One of the arrays that the caller gives to a pass. [`Layer::operands`](crate::Layer::operands)
/// and [`Plan::operands`](crate::Plan::operands) list them.
///
/// ```
/// # use gpunorm::*;
/// let layer = Layer::rms(-1).scale(Param::Buffer(DType::F16));
/// let operands = layer.operands(&TensorDesc::nchw(DType::F32, [2, 8]), Pass::Forward)?;
/// let sizes: Vec<_> = operands.iter().map(|desc| (desc.operand.name(), desc.bytes())).collect();
/// assert_eq!(sizes, [("input", 64), ("output", 64), ("scale", 16)]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct OperandDesc {
    /// Which one it is.
    pub operand: Operand,
    /// What the pass does with it.
    pub access: Access,
    /// Its element type. It is `None` for the 16-byte records, [`Moments`](crate::Moments) and
    /// [`GradientSums`](crate::GradientSums), and for the lengths, which are `u32`.
    pub dtype: Option<DType>,
    pub(crate) view: View,
    /// It was given strides, so its array may be longer than it needs.
    pub(crate) is_placed: bool,
    pub(crate) pixels: Option<Pixels>,
}

impl OperandDesc {
    /// The least size of its array, strides included.
    pub fn bytes(&self) -> usize {
        self.view.extent * self.element_size()
    }

    /// Its format, if it must be given as a texture.
    pub fn texture_format(&self) -> Option<wgpu::TextureFormat> {
        self.pixels.filter(|pixels| pixels.is_texture).map(Pixels::format)
    }

    #[inline]
    pub(crate) fn has_alpha(&self) -> bool {
        self.pixels.is_some_and(Pixels::has_alpha)
    }

    /// The geometry of what a tensor stores, which has alpha after the colours.
    pub(crate) fn stored(&self, geometry: &Geometry) -> Geometry {
        let mut stored = geometry.clone();
        if self.has_alpha() && geometry.rank > 0 {
            stored.dims[geometry.rank - 1] += 1;
            stored.size = crate::geometry::Axes::of(stored.parts.into_iter().zip(stored.dims));
        }
        stored
    }

    /// Fails unless this result can overwrite that operand, element by element.
    pub(crate) fn check_overwrites(&self, read: &Self) -> Result<()> {
        let (operand, other) = (self.operand, read.operand);
        if !operand.may_overwrite(other) {
            Err(Error::Overlap(other.min(operand), other.max(operand)))
        } else if self.view != read.view {
            Err(Error::Strides(
                "to work in place, a result needs those of the tensor that it overwrites; \
                 `TensorDesc::strides` sets both, and `input_strides` only the input's",
            ))
        } else if self.element_size() != read.element_size() {
            Err(Error::Unsupported {
                operand,
                reason: "cannot overwrite a tensor whose elements have another size",
            })
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn element_size(&self) -> usize {
        match (self.dtype, self.operand) {
            (Some(dtype), _) => dtype.size(),
            (None, Operand::Lengths) => size_of::<u32>(),
            (None, _) => size_of::<crate::Moments>(),
        }
    }
}

/// A bit for each operand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OperandSet(u32);

impl OperandSet {
    #[inline]
    pub fn contains(self, operand: Operand) -> bool {
        self.0 >> operand as u32 & 1 == 1
    }

    #[inline]
    pub fn insert(&mut self, operand: Operand) {
        self.0 |= 1 << operand as u32;
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Operand> + Clone {
        let mut left = self.0;
        std::iter::from_fn(move || {
            let operand = *Operand::ALL.get(left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(operand)
        })
    }

    /// The first operand that is here and not in `other`.
    #[inline]
    pub fn first_not_in(self, other: Self) -> Option<Operand> {
        Operand::ALL.get((self.0 & !other.0).trailing_zeros() as usize).copied()
    }
}

impl FromIterator<Operand> for OperandSet {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Operand>>(operands: I) -> Self {
        Self(operands.into_iter().fold(0, |bits, operand| bits | 1 << operand as u32))
    }
}

/// At most one value for each operand, kept in their order. Most passes have few, so it is small.
#[derive(Clone, Debug)]
pub(crate) struct OperandMap<T> {
    pub keys: OperandSet,
    values: SmallVec<T, 4>,
}

impl<T> Default for OperandMap<T> {
    fn default() -> Self {
        Self { keys: OperandSet::default(), values: SmallVec::new() }
    }
}

impl<T> OperandMap<T> {
    #[inline]
    pub fn contains(&self, operand: Operand) -> bool {
        self.keys.contains(operand)
    }

    #[inline]
    fn position(&self, operand: Operand) -> usize {
        (self.keys.0 & ((1 << operand as u32) - 1)).count_ones() as usize
    }

    #[inline]
    pub fn insert(&mut self, operand: Operand, value: T) {
        if self.keys.0 >> operand as u32 == 0 {
            self.values.push(value);
        } else if let Some(old) = self.get_mut(operand) {
            *old = value;
        } else {
            self.values.insert(self.position(operand), value);
        }
        self.keys.insert(operand);
    }

    #[inline]
    pub fn get(&self, operand: Operand) -> Option<&T> {
        self.contains(operand).then(|| &self.values[self.position(operand)])
    }

    #[inline]
    pub fn get_mut(&mut self, operand: Operand) -> Option<&mut T> {
        let position = self.contains(operand).then(|| self.position(operand))?;
        Some(&mut self.values[position])
    }

    #[inline]
    pub fn values(&self) -> std::slice::Iter<'_, T> {
        self.values.iter()
    }

    pub fn values_mut(&mut self) -> std::slice::IterMut<'_, T> {
        self.values.iter_mut()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Operand, &T)> + Clone {
        self.keys.iter().zip(&self.values)
    }
}
