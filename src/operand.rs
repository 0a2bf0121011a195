//! The arrays that take part in a pass.

use smallvec::SmallVec;

use crate::DType;
use crate::tensor::View;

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

            /// The name of its method on [`Buffers`](crate::Buffers), and of its tensor in a result
            /// file.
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
    GradientSums "gradient_sums", Constants "constants",
}

impl Operand {
    pub(crate) const COUNT: usize = Self::ALL.len();
    pub(crate) const PARAMETERS: [Self; 5] =
        [Self::Scale, Self::Bias, Self::Mean, Self::Var, Self::Lengths];

    /// Whether this result may be the same array as that operand, because each element of that is read
    /// before this one's is written.
    pub(crate) fn may_overwrite(self, read: Self) -> bool {
        matches!(
            (self, read),
            (Self::Output, Self::Input | Self::Residual) | (Self::GradInput, Self::GradOutput)
        )
    }

    /// Whether it has the input's shape.
    pub fn is_tensor(self) -> bool {
        use Operand::{GradInput, GradOutput, GradResidual, Input, Output, Residual};
        matches!(self, Input | Residual | Output | GradOutput | GradInput | GradResidual)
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
}

impl OperandDesc {
    /// The least size of its array, strides included.
    pub fn bytes(&self) -> usize {
        self.view.extent * self.element_size()
    }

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

    /// The first operand that is here and not in `other`.
    #[inline]
    pub fn first_not_in(self, other: Self) -> Option<Operand> {
        Operand::ALL.get((self.0 & !other.0).trailing_zeros() as usize).copied()
    }
}

/// At most one value for each operand, kept in their order. Most passes have few, so it is small.
#[derive(Clone, Debug)]
pub(crate) struct OperandMap<T> {
    pub keys: OperandSet,
    values: SmallVec<[T; 4]>,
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

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Operand, &T)> + Clone {
        let mut left = self.keys.0;
        self.values.iter().map(move |value| {
            let operand = Operand::ALL[left.trailing_zeros() as usize];
            left &= left - 1;
            (operand, value)
        })
    }
}
