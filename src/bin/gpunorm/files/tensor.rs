//! A tensor as a file stores it, which is not copied where its bytes can be used as they are.

use std::ops::{Deref, Range};

use anyhow::{Result, bail};
use bytemuck::pod_read_unaligned as read;
use gpunorm::{DType, bf16, f16};

/// How a file stores each element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stored {
    Float(DType),
    Double,
    Integer { bytes: usize, signed: bool },
}

impl Stored {
    pub(super) fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::Double => 8,
            Self::Integer { bytes, .. } => bytes,
        }
    }

    /// The type that the tensor is computed in.
    pub fn dtype(self) -> DType {
        if let Self::Float(dtype) = self { dtype } else { DType::F32 }
    }

    /// Whether it has values that `f32` has not.
    pub fn is_wide(self) -> bool {
        !matches!(self, Self::Float(_)) && self.size() > 2
    }

    fn decode(self, little_endian: &[u8]) -> Number {
        let nearest = match self {
            Self::Float(DType::F32) => read::<f32>(little_endian).into(),
            Self::Float(DType::F16) => read::<f16>(little_endian).into(),
            Self::Float(DType::BF16) => read::<bf16>(little_endian).into(),
            Self::Float(DType::U8) => little_endian[0].into(),
            Self::Double => read(little_endian),
            Self::Integer { bytes, signed } => {
                let bits =
                    little_endian.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let spare = 64 - 8 * bytes;
                // The low bits go apart, so that both parts are exact.
                let low = if bytes > 4 { bits & 0xffff } else { 0 };
                let high = if signed {
                    (((bits - low) << spare).cast_signed() >> spare) as f64
                } else {
                    (bits - low) as f64
                };
                return Number { high, low: low as f64 };
            }
        };
        Number { high: nearest, low: 0.0 }
    }
}

/// A stored value, exactly: the sum of two parts, because an `f64` cannot hold every integer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Number {
    high: f64,
    low: f64,
}

impl Number {
    pub fn value(self) -> f64 {
        self.high + self.low
    }

    /// Keeps what the addition rounds away, by Knuth's two-sum.
    pub fn plus(self, other: Self) -> Self {
        let high = self.high + other.high;
        let of_other = high - self.high;
        let lost = (self.high - (high - of_other)) + (other.high - of_other);
        Self { high, low: self.low + other.low + if high.is_finite() { lost } else { 0.0 } }
    }

    pub fn minus(self, other: Self) -> f64 {
        (self.high - other.high) + (self.low - other.low)
    }

    /// Fails if it is finite, but would not be in `f32`.
    pub fn check_range(self, option: &str) -> Result<()> {
        if self.high.is_finite() && (self.high as f32).is_infinite() {
            bail!("{option} holds {:e}, which is past the range of f32", self.high);
        }
        Ok(())
    }
}

pub struct Tensor {
    pub shape: Vec<usize>,
    pub stored: Stored,
    pub(super) file: Box<dyn Deref<Target = [u8]>>,
    pub(super) bytes: Range<usize>,
    pub(super) big_endian: bool,
    pub(super) column_major: bool,
}

impl Tensor {
    /// The elements in row-major order and in this type, if the file has them so, and aligned.
    pub fn as_bytes(&self, dtype: DType) -> Option<&[u8]> {
        let bytes = &self.file[self.bytes.clone()];
        let is_usable =
            self.stored == Stored::Float(dtype) && !self.big_endian && !self.column_major;
        (is_usable && bytes.as_ptr().align_offset(dtype.size()) == 0).then_some(bytes)
    }

    /// The elements in row-major order, rounded to `f32`.
    pub fn to_f32(&self) -> Vec<f32> {
        match self.stored {
            Stored::Float(dtype) if !self.big_endian && !self.column_major => {
                dtype.widen(&self.file[self.bytes.clone()])
            }
            _ => self.numbers().map(|number| number.value() as f32).collect(),
        }
    }

    /// Fails if a value would become infinite in `f32`.
    pub fn check_range(&self, option: &str) -> Result<()> {
        let may_be_past = self.stored == Stored::Double;
        self.numbers().take_while(|_| may_be_past).try_for_each(|number| number.check_range(option))
    }

    /// The elements one by one, exactly.
    pub fn numbers(&self) -> impl Iterator<Item = Number> {
        let (bytes, size) = (&self.file[self.bytes.clone()], self.stored.size());
        (0..bytes.len() / size).map(move |index| {
            let stored = &bytes
                [if self.column_major { self.transposed(index) } else { index } * size..][..size];
            if !self.big_endian {
                return self.stored.decode(stored);
            }
            let mut swapped = [0; 8];
            swapped.iter_mut().zip(stored.iter().rev()).for_each(|(to, from)| *to = *from);
            self.stored.decode(&swapped[..size])
        })
    }

    fn transposed(&self, mut index: usize) -> usize {
        self.shape.iter().rev().fold(0, |at, &axis| {
            let coordinate = index % axis;
            index /= axis;
            at * axis + coordinate
        })
    }
}
