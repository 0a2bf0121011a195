//! Describes a normalization layer.

use crate::{Activation, Lengths, Param, Running};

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
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::instance().eps(0.0);
    /// let tensor = TensorDesc::nchw(DType::F32, [1, 2, 2]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 3.0, 18.0, 10.0])?;
    /// assert_eq!(y, [-1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn instance() -> Self {
        Self::new(Kind::Instance)
    }

    /// Batch norm for inference, with a given mean and variance for each channel.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::batch([1.0, 10.0], [4.0, 16.0]).eps(0.0);
    /// let tensor = TensorDesc::nchw(DType::F32, [1, 2]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[5f32, 6.0])?;
    /// assert_eq!(y, [2.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn batch(mean: impl Into<Param>, var: impl Into<Param>) -> Self {
        Self::new(Kind::Batch { mean: mean.into(), var: var.into() })
    }

    /// Batch norm for training: statistics for each channel, over the whole batch.
    ///
    /// Add [`running`](Self::running) to update running statistics.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::batch_training().eps(0.0);
    /// let tensor = TensorDesc::nchw(DType::F32, [2, 2]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 18.0, 3.0, 10.0])?;
    /// assert_eq!(y, [-1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn batch_training() -> Self {
        Self::new(Kind::BatchTraining)
    }

    /// Group norm: statistics for each sample and group of channels, in the order `[N, groups]`.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::group(2).eps(0.0);
    /// let tensor = TensorDesc::nchw(DType::F32, [1, 4]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 3.0, 18.0, 10.0])?;
    /// assert_eq!(y, [-1.0, 1.0, 1.0, -1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn group(groups: usize) -> Self {
        Self::new(Kind::Group(groups))
    }

    /// Layer norm over `axis` and all axes after it. `-1` is the last axis.
    ///
    /// Each element of those axes counts as a channel, with its own scale and bias.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::layer(-1).scale([1.0, 5.0]).eps(0.0);
    /// let tensor = TensorDesc::nchw(DType::F32, [2, 2]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 3.0, 18.0, 10.0])?;
    /// assert_eq!(y, [-1.0, 5.0, 1.0, -5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[expect(clippy::self_named_constructors, reason = "it is the layer's name")]
    pub fn layer(axis: isize) -> Self {
        Self::new(Kind::Trailing { axis, centred: true })
    }

    /// RMS norm: like [`layer`](Self::layer), with `mean = 0` and `var = mean(x²)`.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::rms(-1).eps(0.0);
    /// let tensor = TensorDesc::nchw(DType::F32, [1, 4]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[4f32, 0.0, 0.0, 0.0])?;
    /// assert_eq!(y, [2.0, 0.0, 0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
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
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::layer(-1).eps(0.0).residual();
    /// let (mut x, skip) = ([1f32, 3.0], [10.0, 20.0]);
    /// let slices = Slices::in_place(&mut x).residual(&skip);
    /// CpuNorm::new().run(&layer, &TensorDesc::nchw(DType::F32, [2]), Pass::Forward, slices)?;
    /// assert_eq!(x, [9.0, 21.0]);
    /// # Ok::<(), Error>(())
    /// ```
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
}
