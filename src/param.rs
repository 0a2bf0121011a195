//! The small arrays that a layer holds, or finds in GPU buffers.

use std::sync::Arc;

use crate::{DType, Element};

/// A scale, a bias, or a given mean or variance.
///
/// Numbers, slices, arrays and vectors of any [`Element`] convert to it.
///
/// ```
/// # use gpunorm::*;
/// // One scale for all, and a bias for each of two samples of one channel.
/// let layer = Layer::instance().scale(2.0).bias([10.0, 20.0]).eps(0.0);
/// let tensor = TensorDesc::nchw(DType::F32, [2, 1, 2]);
/// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 3.0, 1.0, 3.0])?;
/// assert_eq!(y, [8.0, 12.0, 18.0, 22.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Param {
    /// One number for all channels.
    Scalar(f32),
    /// One value per channel. A scale or bias may instead have `[N, C]` values, one set per sample.
    Values(Arc<[f32]>),
    /// One value per channel, in a GPU buffer that is given to [`bind`](crate::GpuNorm::bind) and
    /// read each time the layer runs.
    Buffer(DType),
    /// Like [`Buffer`](Self::Buffer), with `[N, C]` values.
    BufferPerSample(DType),
}

impl Param {
    pub(crate) fn is_scalar(&self) -> bool {
        matches!(self, Self::Scalar(_))
    }

    /// The values that the host can see.
    pub(crate) fn on_host(&self) -> &[f32] {
        match self {
            Self::Scalar(value) => std::slice::from_ref(value),
            Self::Values(values) => values,
            Self::Buffer(_) | Self::BufferPerSample(_) => &[],
        }
    }
}

impl From<f32> for Param {
    fn from(value: f32) -> Self {
        Self::Scalar(value)
    }
}

impl<T: Element> From<&[T]> for Param {
    fn from(values: &[T]) -> Self {
        Self::Values(values.iter().map(|&value| value.into()).collect())
    }
}

impl<T: Element> From<&Vec<T>> for Param {
    fn from(values: &Vec<T>) -> Self {
        values.as_slice().into()
    }
}

impl<T: Element> From<Vec<T>> for Param {
    fn from(values: Vec<T>) -> Self {
        values.as_slice().into()
    }
}

impl<T: Element, const N: usize> From<[T; N]> for Param {
    fn from(values: [T; N]) -> Self {
        values.as_slice().into()
    }
}

/// The valid length of each sample. Slices, arrays and vectors of `u32` convert to it.
///
/// ```
/// # use gpunorm::*;
/// let layer = Layer::instance().lengths([2]).eps(0.0);
/// let tensor = TensorDesc::nchw(DType::F32, [1, 1, 3]);
/// let y = CpuNorm::new().normalize(&layer, &tensor, &[1.0, 3.0, f32::NAN])?;
/// assert_eq!(y, [-1.0, 1.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub enum Lengths {
    /// One length per sample.
    Values(Arc<[u32]>),
    /// One `u32` per sample, in a GPU buffer that is read each time the layer runs. The host cannot
    /// check these, so a length past the axis counts as the whole axis.
    Buffer,
}

impl<T: AsRef<[u32]>> From<T> for Lengths {
    fn from(values: T) -> Self {
        Self::Values(values.as_ref().into())
    }
}
