//! The small arrays that a layer holds, or finds in GPU buffers.

use std::sync::Arc;

use crate::tensor::Placement;
use crate::{DType, Element};

/// A scale, a bias, a broadcast addend, or a given mean or variance.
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
    /// One value per channel. In instance, batch and group norm it may instead have `[N, C]` values,
    /// one set per sample.
    Values(Arc<[f32]>),
    /// One value per channel, in a GPU buffer that is given to [`bind`](crate::GpuNorm::bind) and
    /// read each time the layer runs. A scale, a bias or an addend may also be a slice that is given with
    /// the call.
    Buffer(DType),
    /// Like [`Buffer`](Self::Buffer), with `[N, C]` values.
    BufferPerSample(DType),
    /// A [`Moments`](crate::Moments) for each channel, in a GPU buffer. As a scale it is
    /// `sqrt(variance + eps)`, and as a bias the mean. [`Layer::style`](crate::Layer::style) makes it both.
    Statistics,
    /// One of the others, after [`shape`](Self::shape).
    Shaped(Arc<Shaped>),
}

/// A parameter's values with their shape and strides.
#[derive(Clone, Debug)]
pub struct Shaped {
    source: Param,
    pub(crate) shape: Option<Vec<usize>>,
    pub(crate) placement: Option<Placement>,
}

impl Param {
    /// States its shape, by which it broadcasts against the tensor.
    ///
    /// With the tensor's rank, each axis is the tensor's or 1. With a lower rank, it is `[C]` or `[N, C]`
    /// in instance, batch and group norm, and otherwise lines up with the normalized axes if it has as
    /// many. Any other shape lines up with the last axes, as in NumPy.
    ///
    /// ```
    /// # use gpunorm::*;
    /// // Two tokens of two heads, with a scale for each head.
    /// let layer = Layer::rms(-1).scale(Param::from([1.0, 1.0, 5.0, 5.0]).shape([2, 2])).eps(0.0);
    /// let y = CpuNorm::new().normalize(&layer, &TensorDesc::dense(DType::F32, [2, 2, 2]), &[4f32; 8])?;
    /// assert_eq!(y, [1.0, 1.0, 5.0, 5.0, 1.0, 1.0, 5.0, 5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn shape(self, shape: impl AsRef<[usize]>) -> Self {
        Self::Shaped(Arc::new(Shaped { shape: Some(shape.as_ref().into()), ..self.into_shaped() }))
    }

    /// Reads it where it lies in a larger array. `offset` and `strides` count elements, with a stride for
    /// each axis of its [`shape`](Self::shape). Its gradient stays dense.
    ///
    /// ```
    /// # use gpunorm::*;
    /// // The second of adaLN's six chunks of `[N, 6D]`.
    /// let (n, d) = (2, 1152);
    /// let scale = Param::Buffer(DType::F16).shape([n, 1, d]).strides(d, [6 * d, 0, 1]);
    /// ```
    #[must_use]
    pub fn strides(self, offset: usize, strides: impl AsRef<[usize]>) -> Self {
        let placement = Some(Placement { offset, strides: strides.as_ref().into() });
        Self::Shaped(Arc::new(Shaped { placement, ..self.into_shaped() }))
    }

    fn into_shaped(self) -> Shaped {
        match self {
            Self::Shaped(shaped) => Arc::unwrap_or_clone(shaped),
            source => Shaped { source, shape: None, placement: None },
        }
    }

    #[inline]
    pub(crate) fn is_scalar(&self) -> bool {
        matches!(self, Self::Scalar(_))
    }

    /// If it is given with each call, its type, which records lack.
    #[inline]
    pub(crate) fn given(&self) -> Option<Option<DType>> {
        match self {
            Self::Buffer(dtype) | Self::BufferPerSample(dtype) => Some(Some(*dtype)),
            Self::Statistics => Some(None),
            Self::Shaped(shaped) => shaped.source.given(),
            Self::Scalar(_) | Self::Values(_) => None,
        }
    }

    /// The values that the layer holds.
    #[inline]
    pub(crate) fn on_host(&self) -> &[f32] {
        match self {
            Self::Scalar(value) => std::slice::from_ref(value),
            Self::Values(values) => values,
            Self::Shaped(shaped) => shaped.source.on_host(),
            Self::Buffer(_) | Self::BufferPerSample(_) | Self::Statistics => &[],
        }
    }
}

#[cfg(feature = "cpu")]
impl Param {
    /// It does not compare how many values there are.
    #[inline]
    pub(crate) fn differs_only_in_values(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Scalar(_), Self::Scalar(_)) | (Self::Values(_), Self::Values(_)) => true,
            (Self::Buffer(own), Self::Buffer(other))
            | (Self::BufferPerSample(own), Self::BufferPerSample(other)) => own == other,
            (Self::Shaped(own), Self::Shaped(other)) => {
                (&own.shape, &own.placement) == (&other.shape, &other.placement)
                    && own.source.differs_only_in_values(&other.source)
            }
            _ => false,
        }
    }

    pub(crate) fn drop_values(&mut self) {
        match self {
            Self::Values(values) => *values = Arc::default(),
            Self::Shaped(shaped) => Arc::make_mut(shaped).source.drop_values(),
            _ => {}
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
