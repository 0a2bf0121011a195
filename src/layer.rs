//! Describes a normalization layer.

use std::sync::Arc;

use crate::{Activation, Lengths, Operand, Param, Running};

/// A normalization layer. Every layer computes
///
/// ```text
/// s = x + addend
/// y = activation((s - mean) / sqrt(var + eps) * (scale + scale_offset) + bias + residual)
/// ```
///
/// with the mean and the biased variance of `s`. They differ in which elements share `mean` and `var`.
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
    pub(crate) scale_offset: f32,
    pub(crate) bias: Param,
    pub(crate) addend: bool,
    pub(crate) broadcast_addend: Option<Param>,
    pub(crate) sum: bool,
    pub(crate) addend_gradients: bool,
    pub(crate) accumulates: bool,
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
    Axes { normalized: Normalized, measure: Measure },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Normalized {
    /// This axis and all after it.
    From(isize),
    Exactly(Arc<[isize]>),
}

/// What a set is divided by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Measure {
    /// Its standard deviation, once its mean is subtracted.
    Deviation,
    RootMeanSquare,
    /// Its Euclidean length.
    Length,
}

impl Layer {
    fn new(kind: Kind) -> Self {
        Self {
            kind,
            eps: 1e-5,
            scale: Param::Scalar(1.0),
            scale_offset: 0.0,
            bias: Param::Scalar(0.0),
            addend: false,
            broadcast_addend: None,
            sum: false,
            addend_gradients: false,
            accumulates: false,
            activation: Activation::Identity,
            residual: false,
            lengths: None,
            running: None,
        }
    }

    fn of_axes(normalized: Normalized, measure: Measure) -> Self {
        let layer = Self::new(Kind::Axes { normalized, measure });
        if measure == Measure::Length { layer.eps(1e-12) } else { layer }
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
    /// let tensor = TensorDesc::dense(DType::F32, [2, 2]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 3.0, 18.0, 10.0])?;
    /// assert_eq!(y, [-1.0, 5.0, 1.0, -5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[expect(clippy::self_named_constructors, reason = "it is the layer's name")]
    pub fn layer(axis: isize) -> Self {
        Self::of_axes(Normalized::From(axis), Measure::Deviation)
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
        Self::of_axes(Normalized::From(axis), Measure::RootMeanSquare)
    }

    /// L2 normalization over `axis` and all axes after it: `x / max(‖x‖, eps)`, as PyTorch's
    /// `F.normalize`. The default `eps` is `1e-12`.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let y = CpuNorm::new().normalize(&Layer::l2(-1), &TensorDesc::dense(DType::F32, [2, 2]), &[0f32, 4.0, 0.0, 0.0])?;
    /// assert_eq!(y, [0.0, 1.0, 0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn l2(axis: isize) -> Self {
        Self::of_axes(Normalized::From(axis), Measure::Length)
    }

    /// Layer norm over exactly these adjacent axes. Its statistics are in the order of the others.
    ///
    /// ```
    /// # use gpunorm::*;
    /// // ConvNeXt's norm of the channels, with no transposes.
    /// let layer = Layer::layer_over([1]).scale([1.0, 5.0]).eps(0.0);
    /// let tensor = TensorDesc::dense(DType::F32, [1, 2, 1, 2]);
    /// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 18.0, 3.0, 10.0])?;
    /// assert_eq!(y, [-1.0, 1.0, 5.0, -5.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn layer_over(axes: impl AsRef<[isize]>) -> Self {
        Self::of_axes(Normalized::Exactly(axes.as_ref().into()), Measure::Deviation)
    }

    /// [`rms`](Self::rms) over exactly these adjacent axes.
    pub fn rms_over(axes: impl AsRef<[isize]>) -> Self {
        Self::of_axes(Normalized::Exactly(axes.as_ref().into()), Measure::RootMeanSquare)
    }

    /// [`l2`](Self::l2) over exactly these adjacent axes.
    pub fn l2_over(axes: impl AsRef<[isize]>) -> Self {
        Self::of_axes(Normalized::Exactly(axes.as_ref().into()), Measure::Length)
    }

    /// Sets what is added to the variance, or for L2 the least divisor. The default is `1e-5`, except
    /// for L2.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Sets the scale, also called gamma or weight. The default is 1.
    pub fn scale(self, scale: impl Into<Param>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// Adds a number to the scale, in `f32`, for weights that are stored as `gamma - 1`: Gemma's and
    /// adaLN's.
    pub fn scale_offset(self, scale_offset: f32) -> Self {
        Self { scale_offset, ..self }
    }

    /// Sets the bias, also called beta. The default is 0.
    pub fn bias(self, bias: impl Into<Param>) -> Self {
        Self { bias: bias.into(), ..self }
    }

    /// Gives each channel the mean and the spread of another tensor's, as AdaIN and colour transfer do.
    /// Those are statistics in a GPU buffer, which [`Buffers::style`](crate::Buffers::style) gives.
    /// All samples of a batch share them, and an empty record gives NaN.
    pub fn style(self) -> Self {
        self.scale(Param::Statistics).bias(Param::Statistics)
    }

    /// Whether it was given [`lengths`](Self::lengths).
    pub fn has_lengths(&self) -> bool {
        self.lengths.is_some()
    }

    /// Applies an activation in the same pass.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Adds a second tensor **before** the norm, as a transformer's residual stream needs. It is given
    /// with the input.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let layer = Layer::rms(-1).addend().sum().eps(0.0);
    /// let (mut x, mut stream) = ([1f32, -3.0], [3f32, -1.0]);
    /// let slices = Slices::in_place(&mut x).addend_in_place(&mut stream);
    /// CpuNorm::new().run(&layer, &TensorDesc::dense(DType::F32, [1, 2]), Pass::Forward, slices)?;
    /// assert_eq!((x, stream), ([1.0, -1.0], [4.0, -4.0]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn addend(self) -> Self {
        Self { addend: true, ..self }
    }

    /// Adds a parameter before the norm, such as a time embedding of `[N, C]`, or the bias of the layer
    /// before. It comes after any [`addend`](Self::addend).
    pub fn broadcast_addend(self, addend: impl Into<Param>) -> Self {
        Self { broadcast_addend: Some(addend.into()), ..self }
    }

    /// Also writes the input plus the addends, as the tensor `sum`. The statistics are those of that
    /// sum before it is rounded.
    ///
    /// A backward pass then reads `grad_sum`, and adds it to the gradients of the input and the addends.
    pub fn sum(self) -> Self {
        Self { sum: true, ..self }
    }

    /// Makes backward passes also write `grad_addend` and `grad_broadcast_addend`, for the addends that
    /// the layer has. The first has the same values as the input's gradient, so it is needed only where
    /// their types or strides differ.
    pub fn addend_gradients(self) -> Self {
        Self { addend_gradients: true, ..self }
    }

    /// Makes backward passes add to the gradients of the scale, the bias and the broadcast addend, as
    /// micro-batches need. Otherwise they overwrite them.
    pub fn accumulate_gradients(self) -> Self {
        Self { accumulates: true, ..self }
    }

    /// Adds a second tensor **after** the norm and before the activation, as a ResNet's block needs. It
    /// is given with the input. To add before the norm, use [`addend`](Self::addend).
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
    /// The rest is padding: it stays out of the statistics, and is written as 0. Layer, RMS and
    /// L2 norm have no spatial axis, and refuse this.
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

    #[inline]
    pub(crate) fn params(&self) -> impl Iterator<Item = (Operand, &Param)> {
        let (mean, var) = match &self.kind {
            Kind::Batch { mean, var } => (Some(mean), Some(var)),
            _ => (None, None),
        };
        let all = [
            (Operand::Scale, Some(&self.scale)),
            (Operand::Bias, Some(&self.bias)),
            (Operand::Mean, mean),
            (Operand::Var, var),
            (Operand::BroadcastAddend, self.broadcast_addend.as_ref()),
        ];
        all.into_iter().filter_map(|(operand, param)| Some((operand, param?)))
    }
}

#[cfg(feature = "cpu")]
impl Layer {
    /// It does not compare how many values the parameters hold, and fails if there are lengths.
    #[inline]
    pub(crate) fn differs_only_in_values(&self, other: &Self) -> bool {
        let options = |layer: &Self| {
            let &Self {
                eps,
                scale_offset,
                addend,
                sum,
                addend_gradients,
                accumulates,
                activation,
                residual,
                running,
                kind: _,
                lengths: _,
                scale: _,
                bias: _,
                broadcast_addend: _,
            } = layer;
            (
                [eps, scale_offset].map(f32::to_bits),
                [addend, sum, addend_gradients, accumulates, residual],
                activation,
                running,
            )
        };
        let is_same_kind = match (&self.kind, &other.kind) {
            (Kind::Instance, Kind::Instance) | (Kind::BatchTraining, Kind::BatchTraining) => true,
            (Kind::Batch { mean, var }, Kind::Batch { mean: other_mean, var: other_var }) => {
                mean.differs_only_in_values(other_mean) && var.differs_only_in_values(other_var)
            }
            (Kind::Group(groups), Kind::Group(other)) => groups == other,
            (
                Kind::Axes { normalized, measure },
                Kind::Axes { normalized: axes, measure: other },
            ) => (normalized, measure) == (axes, other),
            _ => false,
        };
        is_same_kind
            && options(self) == options(other)
            && self.lengths.is_none()
            && other.lengths.is_none()
            && self.scale.differs_only_in_values(&other.scale)
            && self.bias.differs_only_in_values(&other.bias)
            && match (&self.broadcast_addend, &other.broadcast_addend) {
                (Some(own), Some(other)) => own.differs_only_in_values(other),
                (own, other) => own.is_none() && other.is_none(),
            }
    }

    pub(crate) fn drop_values(&mut self) {
        if let Kind::Batch { mean, var } = &mut self.kind {
            [mean, var].into_iter().for_each(Param::drop_values);
        }
        [&mut self.scale, &mut self.bias]
            .into_iter()
            .chain(&mut self.broadcast_addend)
            .for_each(Param::drop_values);
    }
}
