//! Checks a layer, a tensor and a pass against each other. Both back ends start from the result.

use crate::geometry::{Axes, Geometry, Scope};
use crate::layer::Kind;
use crate::moments::{LEAST_VARIANCE, TOO_MANY_IN_SET};
use crate::operand::{OperandMap, OperandSet};
use crate::tensor::View;
use crate::{
    Access, Activation, DType, Error, Gradients, Layer, Layout, Lengths, Moments, Operand,
    OperandDesc, Param, Pass, Result, Running, TensorDesc,
};

/// A pass that is known to make sense.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub layer: Layer,
    pub pass: Pass,
    pub dtype: DType,
    pub geometry: Geometry,
    pub padding: Option<Padding>,
    /// Every array that the caller must give.
    pub needs: OperandMap<OperandDesc>,
}

/// How valid lengths map onto the geometry.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Padding {
    /// Positions in one step along the first spatial axis.
    pub positions: usize,
    /// Elements in one step along that axis, and its length.
    pub step: usize,
    pub steps: usize,
}

impl Layer {
    /// Checks that the layer makes sense for a tensor. This needs no device.
    ///
    /// # Errors
    /// Whatever is wrong with the two descriptions.
    pub fn validate(&self, tensor: &TensorDesc) -> Result<()> {
        self.statistics_len(tensor).map(drop)
    }

    /// How many [`Moments`] the layer has for a tensor.
    ///
    /// # Errors
    /// As for [`validate`](Self::validate).
    pub fn statistics_len(&self, tensor: &TensorDesc) -> Result<usize> {
        Ok(Problem::new(self, tensor, Pass::Forward)?.geometry.sets())
    }

    /// The arrays that the caller must give to a pass.
    ///
    /// # Errors
    /// As for [`validate`](Self::validate), or if the layer has no such pass.
    pub fn operands(&self, tensor: &TensorDesc, pass: Pass) -> Result<Vec<OperandDesc>> {
        Ok(Problem::new(self, tensor, pass)?.needs.values().cloned().collect())
    }
}

impl Problem {
    pub fn new(layer: &Layer, tensor: &TensorDesc, pass: Pass) -> Result<Self> {
        check_numbers(layer)?;
        let (input, output) = tensor.views()?;
        let geometry = geometry(layer, tensor)?;
        let mut problem = Self {
            layer: layer.clone(),
            pass,
            dtype: tensor.dtype,
            geometry,
            padding: padding(layer, tensor, geometry.size)?,
            needs: OperandMap::default(),
        };
        problem.check_params()?;
        problem.check_pass()?;
        problem.fold_samples();
        problem.list_needs(&input, &output);
        Ok(problem)
    }

    /// Whether mean and variance are parameters.
    pub fn frozen(&self) -> bool {
        matches!(self.layer.kind, Kind::Batch { .. })
    }

    pub fn centred(&self) -> bool {
        !matches!(self.layer.kind, Kind::Trailing { centred: false, .. })
    }

    /// Whether the pass reduces the input to moments.
    pub fn computes_moments(&self) -> bool {
        !self.frozen()
            && matches!(self.pass, Pass::Forward | Pass::ForwardWithStatistics | Pass::Statistics)
    }

    /// Whether the pass reduces the gradient to sums for each set.
    pub fn computes_sums(&self) -> bool {
        match self.pass {
            Pass::Backward(wanted) => wanted.input && !self.frozen(),
            pass => matches!(pass, Pass::GradientSums(_)),
        }
    }

    pub fn is_backward(&self) -> bool {
        matches!(self.pass, Pass::Backward(_) | Pass::GradientSums(_) | Pass::BackwardWithSums(_))
    }

    pub fn gradients(&self) -> Gradients {
        match self.pass {
            Pass::Backward(wanted)
            | Pass::GradientSums(wanted)
            | Pass::BackwardWithSums(wanted) => wanted,
            _ => Gradients::default(),
        }
    }

    /// Whether epsilon is above 0, but too small to hide squares that underflow.
    pub fn has_tiny_eps(&self) -> bool {
        !self.frozen() && self.layer.eps > 0.0 && self.layer.eps < LEAST_VARIANCE
    }

    /// How many of each set's elements are not padding, if the host can tell.
    pub fn valid_counts(&self) -> Option<impl Fn(usize) -> usize> {
        let Geometry { size, scope } = self.geometry;
        let (lengths, each) = match (&self.layer.lengths, self.padding) {
            (Some(Lengths::Values(lengths)), Some(padding)) => {
                (&lengths[..], padding.positions * size.group)
            }
            (None, _) => (&[][..], 0),
            _ => return None,
        };
        let in_batch: usize = lengths.iter().map(|&length| length as usize * each).sum();
        let whole = self.geometry.set_len();
        Some(move |set: usize| match scope {
            _ if lengths.is_empty() => whole,
            Scope::Batch => in_batch,
            _ => lengths[set / size.groups] as usize * each,
        })
    }

    /// Whether the pass sums gradients for the scale or the bias.
    pub fn sums_parameters(&self) -> bool {
        self.gradients().scale || self.gradients().bias
    }

    /// How to update running statistics, if this pass does.
    pub fn running(&self) -> Option<Running> {
        self.layer.running.filter(|_| {
            matches!(
                self.pass,
                Pass::Forward | Pass::ForwardWithStatistics | Pass::NormalizeWithRunning
            )
        })
    }

    pub fn uses(&self, operand: Operand) -> bool {
        self.needs.contains(operand)
    }

    pub fn need(&self, operand: Operand) -> &OperandDesc {
        self.needs.get(operand).expect("only operands that the pass uses are looked up")
    }

    pub fn params(&self) -> impl Iterator<Item = (Operand, &Param)> {
        let given = match &self.layer.kind {
            Kind::Batch { mean, var } => Some([(Operand::Mean, mean), (Operand::Var, var)]),
            _ => None,
        };
        let affine = [(Operand::Scale, &self.layer.scale), (Operand::Bias, &self.layer.bias)];
        affine.into_iter().chain(given.into_iter().flatten())
    }

    /// How a parameter's index grows with the sample: 0 unless each sample has its own.
    pub fn sample_stride(&self, param: &Param) -> usize {
        let channels = self.geometry.size.channels();
        match param {
            Param::Values(values) if values.len() != channels => channels,
            Param::BufferPerSample(_) => channels,
            _ => 0,
        }
    }

    pub fn param_len(&self, param: &Param) -> usize {
        let size = self.geometry.size;
        size.channels() * if self.sample_stride(param) == 0 { 1 } else { size.samples }
    }

    /// Fails unless exactly the operands that the pass needs were given.
    pub fn check_given(&self, given: OperandSet) -> Result<()> {
        if let Some(operand) = self.needs.keys.first_not_in(given) {
            return Err(Error::Missing(operand));
        }
        given.first_not_in(self.needs.keys).map_or(Ok(()), |operand| Err(Error::Unused(operand)))
    }

    fn check_params(&self) -> Result<()> {
        let size = self.geometry.size;
        for (operand, param) in self.params() {
            let may_vary = matches!(operand, Operand::Scale | Operand::Bias);
            match param {
                Param::Values(values) => {
                    let (expected, actual) = (size.channels(), values.len());
                    if actual != expected && !(may_vary && actual == size.samples * expected) {
                        return Err(Error::Length { operand, expected, actual });
                    }
                }
                Param::BufferPerSample(_) if !may_vary => {
                    return Err(Error::Unsupported { operand, reason: "cannot differ by sample" });
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn check_pass(&self) -> Result<()> {
        let unsupported = |operand, reason| Err(Error::Unsupported { operand, reason });
        let training = matches!(self.layer.kind, Kind::BatchTraining);
        let wanted = self.gradients();
        if self.frozen() && !matches!(self.pass, Pass::Forward | Pass::Backward(_)) {
            unsupported(Operand::Statistics, "are parameters in batch norm for inference")
        } else if self.layer.running.is_some() && !training {
            unsupported(Operand::RunningMean, "belongs to batch norm in training only")
        } else if self.pass == Pass::NormalizeWithRunning && self.layer.running.is_none() {
            unsupported(Operand::RunningMean, "needs a layer with `running`")
        } else if matches!(self.pass, Pass::GradientSums(_)) && (wanted.input || wanted.residual) {
            let operand = if wanted.input { Operand::GradInput } else { Operand::GradResidual };
            unsupported(
                operand,
                "is written by `Pass::BackwardWithSums`, not by `Pass::GradientSums`",
            )
        } else if wanted.residual && !self.layer.residual {
            unsupported(Operand::GradResidual, "needs a layer with a residual")
        } else if wanted.scale && self.layer.scale.is_scalar() {
            unsupported(Operand::GradScale, "needs a scale for each channel")
        } else if wanted.bias && self.layer.bias.is_scalar() {
            unsupported(Operand::GradBias, "needs a bias for each channel")
        } else if training
            && self.geometry.set_len() == 1
            && matches!(self.pass, Pass::Forward | Pass::ForwardWithStatistics | Pass::Backward(_))
        {
            Err(Error::OneValuePerChannel)
        } else if u32::try_from(self.geometry.set_len()).is_err()
            && (!self.frozen() || self.padding.is_some())
        {
            Err(Error::TooLarge(TOO_MANY_IN_SET))
        } else if self.geometry.sets() > isize::MAX as usize / size_of::<Moments>() {
            Err(Error::TooLarge("the size of the statistics overflows"))
        } else {
            Ok(())
        }
    }

    /// Where nothing tells samples apart they become more rows, which gives kernels longer columns.
    fn fold_samples(&mut self) {
        let alike =
            self.padding.is_none() && self.params().all(|(_, p)| self.sample_stride(p) == 0);
        if alike && self.geometry.scope != Scope::Sample {
            let size = &mut self.geometry.size;
            (size.samples, size.outer) = (1, size.samples * size.outer);
        }
    }

    fn list_needs(&mut self, input: &View, output: &View) {
        use Access::{Read, Update, Write};
        let mut needs = OperandMap::default();
        let mut need = |needed: bool, operand, view: &View, dtype: Option<DType>, access| {
            if needed {
                needs.insert(operand, OperandDesc { operand, access, dtype, view: view.clone() });
            }
        };
        let (backward, wanted) = (self.is_backward(), self.gradients());
        let applies = self.pass != Pass::Statistics;
        let (own, word) = (Some(self.dtype), Some(DType::F32));
        need(true, Operand::Input, input, own, Read);
        need(applies && self.layer.residual, Operand::Residual, output, own, Read);
        need(applies && !backward, Operand::Output, output, own, Write);
        need(backward, Operand::GradOutput, output, own, Read);
        need(wanted.input, Operand::GradInput, input, own, Write);
        need(wanted.residual, Operand::GradResidual, output, own, Write);

        let like = |param| View::dense(self.param_len(param));
        for (operand, param) in self.params() {
            if let Param::Buffer(dtype) | Param::BufferPerSample(dtype) = param {
                need(applies, operand, &like(param), Some(*dtype), Read);
            }
        }
        need(wanted.scale, Operand::GradScale, &like(&self.layer.scale), word, Write);
        need(wanted.bias, Operand::GradBias, &like(&self.layer.bias), word, Write);
        let in_buffer = matches!(self.layer.lengths, Some(Lengths::Buffer));
        need(in_buffer, Operand::Lengths, &View::dense(self.geometry.size.samples), None, Read);

        let sets = View::dense(self.geometry.sets());
        let exchanged = !self.frozen() && self.pass != Pass::Forward;
        let access = if self.computes_moments() { Write } else { Read };
        need(exchanged, Operand::Statistics, &sets, None, access);
        need(matches!(self.pass, Pass::GradientSums(_)), Operand::GradientSums, &sets, None, Write);
        need(
            matches!(self.pass, Pass::BackwardWithSums(_)),
            Operand::GradientSums,
            &sets,
            None,
            Read,
        );
        need(self.running().is_some(), Operand::RunningMean, &sets, word, Update);
        need(self.running().is_some(), Operand::RunningVar, &sets, word, Update);
        self.needs = needs;
    }
}

fn check_numbers(layer: &Layer) -> Result<()> {
    if !(layer.eps.is_finite() && layer.eps >= 0.0) {
        return Err(Error::Epsilon(layer.eps));
    }
    if layer.running.is_some_and(|running| !(0.0..=1.0).contains(&running.weight)) {
        return Err(Error::Momentum);
    }
    if let Kind::Batch { var, .. } = &layer.kind
        && let Some(channel) = var.on_host().iter().position(|var| var + layer.eps < 0.0)
    {
        return Err(Error::NegativeVariance { channel, var: var.on_host()[channel] });
    }
    match layer.activation {
        Activation::LeakyRelu(slope) if !slope.is_finite() => {
            Err(Error::Activation("the slope must be finite"))
        }
        Activation::Clamp(low, high) if low.is_nan() || high.is_nan() || low > high => {
            Err(Error::Activation("the lower bound must not be above the upper"))
        }
        _ => Ok(()),
    }
}

fn geometry(layer: &Layer, tensor: &TensorDesc) -> Result<Geometry> {
    let (shape, rank) = (&tensor.shape[..], tensor.shape.len());
    let product = |axes: &[usize]| axes.iter().product();
    if let Kind::Trailing { axis, .. } = layer.kind {
        let first = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
        let first = first.filter(|&first| first < rank).ok_or(Error::Axis { axis, rank })?;
        let (leading, normalized) = shape.split_at(first);
        let (samples, outer) = leading.split_at(first.min(1));
        let (samples, outer, group) = (product(samples), product(outer), product(normalized));
        let size = Axes { samples, outer, groups: 1, group, inner: 1 };
        return Ok(Geometry { size, scope: Scope::Row });
    }
    if rank < 2 {
        return Err(Error::Rank { rank, least: 2 });
    }
    let (channels, plane) = match tensor.layout {
        Layout::Nchw => (shape[1], product(&shape[2..])),
        Layout::Nhwc => (shape[rank - 1], product(&shape[1..rank - 1])),
    };
    // With one channel the layouts are the same, and planes are contiguous.
    let channels_last = tensor.layout == Layout::Nhwc && channels > 1;
    let (outer, inner) = if channels_last { (plane, 1) } else { (1, plane) };
    let (groups, group, scope) = match layer.kind {
        Kind::Group(groups)
            if groups == 0 || channels % groups != 0 || groups.checked_mul(shape[0]).is_none() =>
        {
            return Err(Error::Groups { groups, channels });
        }
        Kind::Group(groups) => (groups, channels / groups, Scope::Sample),
        Kind::Instance => (channels, 1, Scope::Sample),
        _ => (channels, 1, Scope::Batch),
    };
    Ok(Geometry { size: Axes { samples: shape[0], outer, groups, group, inner }, scope })
}

fn padding(layer: &Layer, tensor: &TensorDesc, size: Axes) -> Result<Option<Padding>> {
    let Some(lengths) = &layer.lengths else { return Ok(None) };
    let operand = Operand::Lengths;
    if tensor.shape.len() < 3 || matches!(layer.kind, Kind::Trailing { .. }) {
        return Err(Error::Unsupported {
            operand,
            reason: "need a spatial axis, and there is none",
        });
    }
    let positions = tensor.shape[if tensor.layout == Layout::Nchw { 2 } else { 1 }];
    if let Lengths::Values(values) = lengths {
        if values.len() != size.samples {
            return Err(Error::Length { operand, expected: size.samples, actual: values.len() });
        }
        if let Some(sample) = values.iter().position(|&length| length as usize > positions) {
            return Err(Error::LengthPastAxis { sample, length: values[sample], positions });
        }
    }
    let (steps, along_outer) = (positions, size.outer > 1);
    let positions = size.outer * size.inner / steps.max(1);
    let step = positions * if along_outer { size.channels() } else { 1 };
    Ok(Some(Padding { positions, step, steps }))
}
