//! What to compute with a layer.

/// What to compute with a layer.
///
/// Every pass reads the input. The others that it needs are listed here, besides those of the
/// layer's options. [`Layer::operands`](crate::Layer::operands) lists them all.
///
/// ```
/// # use gpunorm::*;
/// let (cpu, layer) = (CpuNorm::new(), Layer::instance().eps(0.0));
/// let tensor = TensorDesc::nchw(DType::F32, [1, 1, 2]);
/// let mut seen = [Moments::default()];
/// cpu.run(&layer, &tensor, Pass::Statistics, Slices::new(&[1f32, 5.0]).statistics_out(&mut seen))?;
///
/// let mut other = [3f32, 7.0];
/// cpu.run(&layer, &tensor, Pass::Normalize, Slices::in_place(&mut other).statistics(&seen))?;
/// assert_eq!(other, [0.0, 2.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pass {
    /// Writes the output, and updates running statistics if the layer has them.
    #[default]
    Forward,
    /// Like `Forward`, and also writes the statistics, for a backward pass or for inspection.
    ForwardWithStatistics,
    /// Only writes the statistics: `compute_mean_var` alone. It needs no residual, scale or bias.
    Statistics,
    /// Reads statistics and writes the output: the normalize pass alone.
    Normalize,
    /// Like `Normalize`, and also updates running statistics from those that it reads, as shards
    /// that share a batch do.
    NormalizeWithRunning,
    /// Reads the output's gradient and the forward pass's statistics, and writes these gradients.
    /// Batch norm for inference has no statistics to read.
    ///
    /// The input's gradient needs statistics of this tensor alone. For merged ones, use the next two.
    Backward(Gradients),
    /// The first half of `Backward`: writes this tensor's [`GradientSums`](crate::GradientSums), and
    /// its share of the scale's and the bias's gradients if those are asked for.
    GradientSums(Gradients),
    /// The second half: like `Backward`, but reads the sums, merged over the same elements as the
    /// statistics.
    BackwardWithSums(Gradients),
}

impl Pass {
    #[inline]
    pub(crate) fn is_backward(self) -> bool {
        matches!(self, Self::Backward(_) | Self::GradientSums(_) | Self::BackwardWithSums(_))
    }

    #[inline]
    pub(crate) fn gradients(self) -> Gradients {
        match self {
            Self::Backward(wanted)
            | Self::GradientSums(wanted)
            | Self::BackwardWithSums(wanted) => wanted,
            _ => Gradients::default(),
        }
    }
}

/// Which gradients a backward pass writes. The others cost nothing.
///
/// A scale or bias that is one number for all channels has no gradient. For those of addends, see
/// [`Layer::addend_gradients`](crate::Layer::addend_gradients).
///
/// ```
/// use gpunorm::Gradients;
///
/// let with_residual = Gradients { residual: true, ..Gradients::INPUT_SCALE_BIAS };
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Gradients {
    /// The input's.
    pub input: bool,
    /// The residual's.
    pub residual: bool,
    /// The scale's, in `f32` and in the scale's shape.
    pub scale: bool,
    /// The bias's, in `f32` and in the bias's shape.
    pub bias: bool,
}

impl Gradients {
    /// Only the input's gradient.
    pub const INPUT: Self = Self { input: true, residual: false, scale: false, bias: false };
    /// The gradients of the scale and the bias, without the input's.
    pub const SCALE_BIAS: Self = Self { input: false, ..Self::INPUT_SCALE_BIAS };
    /// The gradients of the input and the scale, for a layer with no bias.
    pub const INPUT_SCALE: Self = Self { scale: true, ..Self::INPUT };
    /// The gradients of the input, the scale and the bias.
    pub const INPUT_SCALE_BIAS: Self = Self { bias: true, ..Self::INPUT_SCALE };
}
