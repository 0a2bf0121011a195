//! Describes a normalization layer.

use std::sync::Arc;

use crate::problem::Problem;
use crate::{DType, Element, Pass, Result, TensorDesc};

/// A normalization layer. Every layer computes
///
/// ```text
/// y = activation((x - mean) / sqrt(var + eps) * scale + bias + residual)
/// ```
///
/// with the biased variance. They differ in which elements share `mean` and `var`.
///
/// ```
/// use gpunorm::{Activation, DType, Layer, TensorDesc};
///
/// let layer = Layer::group(2).scale([1.0, 2.0, 3.0, 4.0]).activation(Activation::Silu);
/// assert!(layer.validate(&TensorDesc::nchw(DType::F16, [8, 4, 64, 64])).is_ok());
/// assert!(layer.validate(&TensorDesc::nchw(DType::F16, [8, 6, 64, 64])).is_err());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Layer {
    pub(crate) kind: Kind,
    pub(crate) eps: f32,
    pub(crate) scale: Param,
    pub(crate) bias: Param,
    pub(crate) activation: Activation,
    pub(crate) residual: bool,
    pub(crate) lengths: Option<Lengths>,
    pub(crate) running: Option<Running>,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Instance,
    Batch { mean: Param, var: Param },
    BatchTraining,
    Group(usize),
    Trailing { axis: isize, centred: bool },
}

impl Layer {
    fn new(kind: Kind) -> Self {
        Self {
            kind,
            eps: 1e-5,
            scale: Param::Scalar(1.0),
            bias: Param::Scalar(0.0),
            activation: Activation::Identity,
            residual: false,
            lengths: None,
            running: None,
        }
    }

    /// Instance norm: statistics for each sample and channel, in the order `[N, C]`.
    pub fn instance() -> Self {
        Self::new(Kind::Instance)
    }

    /// Batch norm for inference, with a given mean and variance for each channel.
    pub fn batch(mean: impl Into<Param>, var: impl Into<Param>) -> Self {
        Self::new(Kind::Batch { mean: mean.into(), var: var.into() })
    }

    /// Batch norm for training: statistics for each channel, over the whole batch.
    ///
    /// Add [`running`](Self::running) to update running statistics.
    pub fn batch_training() -> Self {
        Self::new(Kind::BatchTraining)
    }

    /// Group norm: statistics for each sample and group of channels, in the order `[N, groups]`.
    pub fn group(groups: usize) -> Self {
        Self::new(Kind::Group(groups))
    }

    /// Layer norm over `axis` and all axes after it. `-1` is the last axis.
    ///
    /// Each element of those axes counts as a channel, with its own scale and bias.
    #[expect(clippy::self_named_constructors, reason = "it is the layer's name")]
    pub fn layer(axis: isize) -> Self {
        Self::new(Kind::Trailing { axis, centred: true })
    }

    /// RMS norm: like [`layer`](Self::layer), with `mean = 0` and `var = mean(x²)`.
    pub fn rms(axis: isize) -> Self {
        Self::new(Kind::Trailing { axis, centred: false })
    }

    /// Sets what is added to the variance. The default is `1e-5`.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Sets the scale, also called gamma or weight. The default is 1.
    pub fn scale(self, scale: impl Into<Param>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Sets the bias, also called beta. The default is 0.
    pub fn bias(self, bias: impl Into<Param>) -> Self {
        Self { bias: bias.into(), ..self }
    }

    /// Applies an activation in the same pass.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Adds a second tensor before the activation. It is given with the input.
    pub fn residual(self) -> Self {
        Self { residual: true, ..self }
    }

    /// Sets how many positions along the first spatial axis are valid in each sample.
    ///
    /// The rest is padding: it stays out of the statistics, and is written as 0. Layer and RMS
    /// norm have no spatial axis, and refuse this.
    pub fn lengths(self, lengths: impl Into<Lengths>) -> Self {
        Self { lengths: Some(lengths.into()), ..self }
    }

    /// Makes each forward pass of [`batch_training`](Self::batch_training) update running
    /// statistics, which are given with the input.
    ///
    /// Channels with fewer than two valid values keep theirs.
    pub fn running(self, running: Running) -> Self {
        Self { running: Some(running), ..self }
    }

    /// Checks that the layer makes sense for a tensor. This needs no device.
    ///
    /// # Errors
    /// Whatever is wrong with the two descriptions.
    pub fn validate(&self, tensor: &TensorDesc) -> Result<()> {
        self.statistics_len(tensor).map(drop)
    }

    /// How many [`Moments`](crate::Moments) the layer has for a tensor.
    ///
    /// # Errors
    /// As for [`validate`](Self::validate).
    pub fn statistics_len(&self, tensor: &TensorDesc) -> Result<usize> {
        Ok(Problem::new(self, tensor, Pass::Forward)?.geometry.sets())
    }
}

/// A scale, a bias, or a given mean or variance.
///
/// Numbers, slices, arrays and vectors of any [`Element`] convert to it.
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

/// A function applied to each result. All of them keep NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `z`
    #[default]
    Identity,
    /// `max(z, 0)`
    Relu,
    /// `z` if positive, otherwise `z` times this slope.
    LeakyRelu(f32),
    /// `z` held between these bounds. ReLU6 is `Clamp(0.0, 6.0)`.
    Clamp(f32, f32),
    /// `z / (1 + exp(-z))`
    Silu,
    /// `z * (1 + erf(z / sqrt(2))) / 2`
    Gelu,
    /// `z * (1 + tanh(sqrt(2 / π) * (z + 0.044715 * z³))) / 2`
    GeluTanh,
}

/// How running statistics follow the batch's: `running = (1 - weight) * running + weight * batch`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Running {
    /// The weight of the batch, from 0 to 1.
    pub weight: f32,
    /// Whether the batch's variance is divided by `count - 1` rather than `count`.
    pub unbiased: bool,
}

impl Running {
    /// PyTorch's convention: `momentum` weighs the batch, and the variance is unbiased.
    pub fn pytorch(momentum: f32) -> Self {
        Self { weight: momentum, unbiased: true }
    }

    /// ONNX's convention: `momentum` weighs the old value, and the variance is biased.
    pub fn onnx(momentum: f32) -> Self {
        Self { weight: 1.0 - momentum, unbiased: false }
    }
}

impl Default for Running {
    /// PyTorch's default: a momentum of 0.1.
    fn default() -> Self {
        Self::pytorch(0.1)
    }
}
