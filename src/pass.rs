//! What to compute with a layer, and the arrays that take part.

/// What to compute with a layer.
///
/// Every pass reads the input. The others that it needs are listed here, besides the residual if
/// the layer has one and any parameters that live in buffers.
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

/// Which gradients a backward pass writes. The others cost nothing.
///
/// A scale or bias that is one number for all channels has no gradient.
///
/// ```
/// use gpunorm::Gradients;
///
/// let with_residual = Gradients { residual: true, ..Gradients::INPUT_SCALE_BIAS };
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Gradients {
    /// The input's, in the tensor's type.
    pub input: bool,
    /// The residual's, in the tensor's type.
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

/// Names one of a pass's arrays in an [`Error`](crate::Error).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its method on `Buffers`")]
pub enum Operand {
    Input,
    Residual,
    Output,
    GradOutput,
    GradInput,
    GradResidual,
    Scale,
    Bias,
    Mean,
    Var,
    Lengths,
    Statistics,
    RunningMean,
    RunningVar,
    GradScale,
    GradBias,
    Scratch,
    GradientSums,
}

impl Operand {
    pub(crate) const COUNT: usize = Self::GradientSums as usize + 1;
    pub(crate) const PARAMETERS: [Self; 5] =
        [Self::Scale, Self::Bias, Self::Mean, Self::Var, Self::Lengths];

    /// Whether it has the input's shape.
    pub(crate) fn is_tensor(self) -> bool {
        use Operand::{GradInput, GradOutput, GradResidual, Input, Output, Residual};
        matches!(self, Input | Residual | Output | GradOutput | GradInput | GradResidual)
    }
}

impl std::fmt::Display for Operand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Input => "input",
            Self::Residual => "residual",
            Self::Output => "output",
            Self::GradOutput => "grad_output",
            Self::GradInput => "grad_input",
            Self::GradResidual => "grad_residual",
            Self::Scale => "scale",
            Self::Bias => "bias",
            Self::Mean => "mean",
            Self::Var => "var",
            Self::Lengths => "lengths",
            Self::Statistics => "statistics",
            Self::RunningMean => "running_mean",
            Self::RunningVar => "running_var",
            Self::GradScale => "grad_scale",
            Self::GradBias => "grad_bias",
            Self::Scratch => "scratch",
            Self::GradientSums => "gradient_sums",
        })
    }
}

/// At most one value for each operand.
#[derive(Clone, Debug)]
pub(crate) struct OperandMap<T>([Option<(Operand, T)>; Operand::COUNT]);

impl<T> Default for OperandMap<T> {
    fn default() -> Self {
        Self([const { None }; Operand::COUNT])
    }
}

impl<T> OperandMap<T> {
    pub fn insert(&mut self, operand: Operand, value: T) {
        self.0[operand as usize] = Some((operand, value));
    }

    pub fn get(&self, operand: Operand) -> Option<&T> {
        self.0[operand as usize].as_ref().map(|(_, value)| value)
    }

    pub fn get_mut(&mut self, operand: Operand) -> Option<&mut T> {
        self.0[operand as usize].as_mut().map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Operand, &T)> {
        self.0.iter().flatten().map(|(operand, value)| (*operand, value))
    }
}
