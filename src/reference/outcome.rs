//! A case's results, and how to get them on host slices.

use super::{Arrays, BackEnd, Case, Data, EARLIER_GRADIENT};
use crate::{Moments, Operand, Result, TensorDesc};

/// What a back end computed. What it did not is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub output: Vec<f32>,
    pub statistics: Vec<Moments>,
    pub running_mean: Vec<f32>,
    pub running_var: Vec<f32>,
    pub grad_input: Vec<f32>,
    pub grad_residual: Vec<f32>,
    pub grad_scale: Vec<f32>,
    pub grad_bias: Vec<f32>,
    pub sum: Vec<f32>,
    pub grad_addend: Vec<f32>,
    pub grad_broadcast_addend: Vec<f32>,
}

impl Outcome {
    /// Every result that the case has, full of NaN so that nothing unwritten can pass.
    pub fn blank(case: &Case, data: &Data) -> Self {
        let nan = f32::NAN;
        let unwritten = Moments { count: u32::MAX, pivot: nan, offset: nan, m2: nan };
        let statistics = vec![unwritten; case.result_len(Operand::Statistics)];
        let mut blank = Self { statistics, ..Self::default() };
        for (operand, values) in blank.floats_mut() {
            *values = match (operand, case.result_len(operand)) {
                (Operand::Output, _) if case.in_place => data.input.clone(),
                (Operand::Sum, 1..) if case.in_place => data.addend.clone(),
                (Operand::RunningMean, 1..) => data.mean.clone(),
                (Operand::RunningVar, 1..) => data.var.clone(),
                (_, len) if case.accumulates && !operand.is_tensor() => vec![EARLIER_GRADIENT; len],
                (_, len) => vec![nan; len],
            };
        }
        blank
    }

    pub async fn of(case: &Case, data: &Data, norm: &impl BackEnd) -> Result<Self> {
        Self::blank(case, data).fill(case, &case.tensor(), data, norm).await
    }

    /// Runs the case over what the results hold now. All tensors are laid out as `tensor` says.
    pub async fn fill(
        self,
        case: &Case,
        tensor: &TensorDesc,
        data: &Data,
        norm: &impl BackEnd,
    ) -> Result<Self> {
        let (layer, mut arrays) = (case.layer(data), self.into_arrays(case, data));
        for pass in case.passes() {
            let slices = arrays.slices(&layer.operands(tensor, pass)?, &case.aliasing());
            norm.run_pass(&layer, tensor, pass, slices).await?;
        }
        Ok(Self::from_arrays(case, &arrays))
    }

    /// These results and the data, each in its own type.
    pub fn into_arrays(self, case: &Case, data: &Data) -> Arrays<'static> {
        let mut arrays = Arrays::default();
        for (operand, values) in data.floats().into_iter().chain(self.floats()) {
            arrays.insert(operand, &case.dtype_of(operand).narrow(values));
        }
        arrays.insert(Operand::Lengths, bytemuck::cast_slice(&data.lengths));
        arrays.insert(Operand::Statistics, bytemuck::cast_slice(&self.statistics));
        arrays
    }

    pub fn from_arrays(case: &Case, arrays: &Arrays) -> Self {
        let bytes = |operand| arrays.get(operand).unwrap_or_default();
        let statistics = bytemuck::pod_collect_to_vec(bytes(Operand::Statistics));
        let mut outcome = Self { statistics, ..Self::default() };
        for (operand, values) in outcome.floats_mut() {
            *values = case.dtype_of(operand).widen(bytes(operand));
        }
        outcome
    }
}

/// Lists a struct's arrays of `f32` by operand.
macro_rules! floats {
    ($type:ty { $($field:ident: $operand:ident),* $(,)? }) => {
        impl $type {
            pub fn floats(&self) -> Vec<(Operand, &Vec<f32>)> {
                vec![$((Operand::$operand, &self.$field)),*]
            }

            pub fn floats_mut(&mut self) -> Vec<(Operand, &mut Vec<f32>)> {
                vec![$((Operand::$operand, &mut self.$field)),*]
            }
        }
    };
}

floats!(Data {
    input: Input,
    residual: Residual,
    grad_output: GradOutput,
    scale: Scale,
    bias: Bias,
    mean: Mean,
    var: Var,
    addend: Addend,
    grad_sum: GradSum,
    broadcast_addend: BroadcastAddend,
});

floats!(Outcome {
    output: Output,
    running_mean: RunningMean,
    running_var: RunningVar,
    grad_input: GradInput,
    grad_residual: GradResidual,
    grad_scale: GradScale,
    grad_bias: GradBias,
    sum: Sum,
    grad_addend: GradAddend,
    grad_broadcast_addend: GradBroadcastAddend,
});
