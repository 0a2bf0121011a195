//! What can be wrong with a layer's numbers and options, whatever its strides.

use super::Problem;
use crate::layer::Kind;
use crate::moments::TOO_MANY_IN_SET;
use crate::{Activation, DType, Error, Layer, Lengths, Moments, Operand, Pass, Result};

#[inline]
pub(super) fn numbers(layer: &Layer) -> Result<()> {
    if !(layer.eps.is_finite() && layer.eps >= 0.0) {
        return Err(Error::Epsilon(layer.eps));
    }
    if !layer.scale_offset.is_finite() {
        return Err(Error::Unsupported {
            operand: Operand::Scale,
            reason: "must have a finite offset",
        });
    }
    if layer.running.is_some_and(|running| !(0.0..=1.0).contains(&running.weight)) {
        return Err(Error::Momentum);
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

/// `None` stands for statistics.
#[inline]
pub(super) fn dtype(operand: Operand, dtype: Option<DType>) -> Result<()> {
    use Operand::{Addend, Bias, Input, Output, Residual, Scale, Sum};
    let reason = match dtype {
        Some(DType::U8) if !matches!(operand, Input | Output | Addend | Sum | Residual) => {
            "cannot be `U8`, because parameters and gradients need a float type"
        }
        None if !matches!(operand, Scale | Bias) => {
            "cannot be `Param::Statistics`; only a scale or a bias can"
        }
        _ => return Ok(()),
    };
    Err(Error::Unsupported { operand, reason })
}

/// `positions` is the length of the first spatial axis, if there is one.
pub(super) fn lengths(lengths: &Lengths, samples: usize, positions: Option<usize>) -> Result<()> {
    let operand = Operand::Lengths;
    let positions = positions.ok_or(Error::Unsupported {
        operand,
        reason: "need instance, batch or group norm of a tensor with a spatial axis",
    })?;
    let Lengths::Values(values) = lengths else { return Ok(()) };
    if values.len() != samples {
        return Err(Error::Length { operand, expected: samples, actual: values.len() });
    }
    match values.iter().position(|&length| length as usize > positions) {
        Some(sample) => Err(Error::LengthPastAxis { sample, length: values[sample], positions }),
        None => Ok(()),
    }
}

#[inline]
pub(super) fn pass(layer: &Layer, pass: Pass) -> Result<()> {
    let unsupported = |operand, reason| Err(Error::Unsupported { operand, reason });
    let wanted = pass.gradients();
    if matches!(layer.kind, Kind::Batch { .. })
        && !matches!(pass, Pass::Forward | Pass::Backward(_))
    {
        unsupported(Operand::Statistics, "are parameters in batch norm for inference")
    } else if layer.running.is_some() && !matches!(layer.kind, Kind::BatchTraining) {
        unsupported(Operand::RunningMean, "belongs to batch norm in training only")
    } else if pass == Pass::NormalizeWithRunning && layer.running.is_none() {
        unsupported(Operand::RunningMean, "needs a layer with `running`")
    } else if matches!(pass, Pass::GradientSums(_)) && (wanted.input || wanted.residual) {
        let operand = if wanted.input { Operand::GradInput } else { Operand::GradResidual };
        unsupported(operand, "is written by `Pass::BackwardWithSums`, not by `Pass::GradientSums`")
    } else if wanted.residual && !layer.residual {
        unsupported(Operand::GradResidual, "needs a layer with a residual")
    } else if wanted.scale && layer.scale.is_scalar() {
        unsupported(Operand::GradScale, "needs a scale that is an array, not a number")
    } else if wanted.bias && layer.bias.is_scalar() {
        unsupported(Operand::GradBias, "needs a bias that is an array, not a number")
    } else if layer.addend_gradients
        && !layer.addend
        && layer.broadcast_addend.as_ref().is_none_or(|own| own.is_scalar())
    {
        unsupported(
            Operand::GradAddend,
            "needs a layer with an `addend`, or a `broadcast_addend` that is an array",
        )
    } else {
        Ok(())
    }
}

impl Problem {
    #[inline]
    pub(super) fn check_sets(&self) -> Result<()> {
        let (set_len, is_empty) = (self.geometry.set_len(), self.geometry.size.len() == 0);
        if matches!(self.layer.kind, Kind::BatchTraining)
            && set_len == 1
            && !is_empty
            && matches!(self.pass, Pass::Forward | Pass::ForwardWithStatistics | Pass::Backward(_))
        {
            Err(Error::OneValuePerChannel)
        } else if u32::try_from(set_len).is_err()
            && !is_empty
            && (!self.frozen() || self.padding.is_some())
        {
            Err(Error::TooLarge(TOO_MANY_IN_SET))
        } else if self.geometry.sets() > isize::MAX as usize / size_of::<Moments>() {
            Err(Error::TooLarge("the size of the statistics overflows"))
        } else {
            self.check_given_statistics()
        }
    }

    #[inline]
    fn check_given_statistics(&self) -> Result<()> {
        if !self.frozen() {
            return Ok(());
        }
        let spanned = self.geometry.spanned();
        for operand in [Operand::Mean, Operand::Var] {
            if self.view(operand).is_some_and(|view| {
                view.strides.iter().zip(spanned).any(|(&stride, spans)| spans && stride != 0)
            }) {
                return Err(Error::Unsupported { operand, reason: "can differ only by channel" });
            }
        }
        self.check_variances(&self.layer)
    }

    /// For this problem's layer, or one that differs from it only in its values.
    #[inline]
    pub(crate) fn check_variances(&self, layer: &Layer) -> Result<()> {
        let Kind::Batch { var, .. } = &layer.kind else { return Ok(()) };
        let (values, view) = (var.on_host(), self.view(Operand::Var).copied().unwrap_or_default());
        let is_negative = |var: f32| var + layer.eps < 0.0;
        let values = values.get(view.offset..view.extent.max(1)).unwrap_or_default();
        // Without an early exit, the usual case takes a vector at a time.
        if !values.iter().fold(false, |any, &var| any | is_negative(var)) {
            return Ok(());
        }
        let stride = view.strides.into_iter().max().unwrap_or(0).max(1);
        match values.iter().step_by(stride).enumerate().find(|own| is_negative(*own.1)) {
            Some((channel, &var)) => Err(Error::NegativeVariance { channel, var }),
            None => Ok(()),
        }
    }
}
