//! The types that tensors are stored in.

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

/// How a tensor's elements are stored. Arithmetic and statistics are always `f32`.
///
/// ```
/// # use gpunorm::*;
/// assert_eq!((bf16::DTYPE, bf16::DTYPE.size()), (DType::BF16, 2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 half precision. Results too large for it are infinite.
    F16,
    /// bfloat16. Results are rounded to nearest even.
    BF16,
    /// Whole numbers from 0 to 255. Results are rounded to nearest and saturate, and NaN becomes 0.
    U8,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 => 1,
        }
    }

    /// The bytes of an array of this type with the nearest values.
    pub fn narrow(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::F32 => bytemuck::cast_slice(values).into(),
            Self::F16 => bytemuck::cast_slice(&Vec::<f16>::from_f32_slice(values)).into(),
            Self::BF16 => bytemuck::cast_slice(&Vec::<bf16>::from_f32_slice(values)).into(),
            Self::U8 => values.iter().map(|&value| u8::from_f32(value)).collect(),
        }
    }

    /// The values of an array of this type, whose bytes need not be aligned.
    pub fn widen(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytemuck::pod_collect_to_vec(bytes),
            Self::F16 => bytemuck::pod_collect_to_vec::<_, f16>(bytes).to_f32_vec(),
            Self::BF16 => bytemuck::pod_collect_to_vec::<_, bf16>(bytes).to_f32_vec(),
            Self::U8 => bytes.iter().map(|&byte| byte.into()).collect(),
        }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::U8 => "u8",
        })
    }
}

/// A Rust type that a tensor can hold: [`f32`], [`f16`](struct@f16), [`bf16`] or [`u8`].
pub trait Element: bytemuck::Pod + Send + Sync + Into<f32> + sealed::Sealed {
    /// The matching storage type.
    const DTYPE: DType;

    /// The nearest value of this type.
    fn from_f32(value: f32) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! element {
    ($type:ty, $dtype:ident, $from:expr) => {
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            fn from_f32(value: f32) -> Self {
                $from(value)
            }
        }
    };
}

element!(f32, F32, f32::from);
element!(f16, F16, f16::from_f32);
element!(bf16, BF16, bf16::from_f32);
element!(u8, U8, |value: f32| value.round_ties_even() as u8);
