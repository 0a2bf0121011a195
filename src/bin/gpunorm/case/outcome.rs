//! Runs a case on host slices.

use gpunorm::{AutoNorm, DType, Element, Moments, Pass, Result, Slices, TensorDesc, bf16, f16};

use super::{Case, Data, Kind, narrowed, widened};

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
}

impl Outcome {
    /// Every result that the case has, full of NaN so that nothing unwritten can pass.
    pub fn blank(case: &Case, data: &Data) -> Self {
        let wanted = case.backward.unwrap_or_default();
        let nans = |used: bool, len: usize| vec![f32::NAN; if used { len } else { 0 }];
        let sets =
            if case.kind == Kind::Batch { 0 } else { case.shapes().statistics.iter().product() };
        let running = |values: &Vec<f32>| case.running.map_or_else(Vec::new, |_| values.clone());
        Self {
            output: if case.in_place { data.input.clone() } else { nans(true, case.elements()) },
            statistics: vec![
                Moments {
                    count: u32::MAX,
                    pivot: f32::NAN,
                    offset: f32::NAN,
                    m2: f32::NAN
                };
                sets
            ],
            running_mean: running(&data.mean),
            running_var: running(&data.var),
            grad_input: nans(wanted.input, case.elements()),
            grad_residual: nans(wanted.residual, case.elements()),
            grad_scale: nans(wanted.scale, data.scale.len()),
            grad_bias: nans(wanted.bias, data.bias.len()),
        }
    }

    pub fn lengths(&self) -> [(&'static str, usize); 8] {
        [
            ("output", self.output.len()),
            ("statistics", self.statistics.len()),
            ("running_mean", self.running_mean.len()),
            ("running_var", self.running_var.len()),
            ("grad_input", self.grad_input.len()),
            ("grad_residual", self.grad_residual.len()),
            ("grad_scale", self.grad_scale.len()),
            ("grad_bias", self.grad_bias.len()),
        ]
    }

    pub async fn of(case: &Case, data: &Data, norm: &AutoNorm) -> Result<Self> {
        Self::blank(case, data).fill(case, &case.tensor(), data, norm).await
    }

    /// Runs the case over what the results hold now. All tensors are laid out as `tensor` says.
    pub async fn fill(
        self,
        case: &Case,
        tensor: &TensorDesc,
        data: &Data,
        norm: &AutoNorm,
    ) -> Result<Self> {
        match case.dtype {
            DType::F32 => self.fill_as::<f32>(case, tensor, data, norm).await,
            DType::F16 => self.fill_as::<f16>(case, tensor, data, norm).await,
            DType::BF16 => self.fill_as::<bf16>(case, tensor, data, norm).await,
        }
    }

    async fn fill_as<T: Element>(
        self,
        case: &Case,
        tensor: &TensorDesc,
        data: &Data,
        norm: &AutoNorm,
    ) -> Result<Self> {
        let (layer, mut typed) = (case.layer(data), Typed::<T>::new(self, data));
        let (pass, slices) = typed.forward(case, true);
        norm.run(&layer, tensor, pass, slices).await?;
        if case.backward.is_some() {
            let (pass, slices) = typed.backward(case);
            norm.run(&layer, tensor, pass, slices).await?;
        }
        Ok(typed.into_outcome())
    }
}

/// A case's arrays with the tensors in its own type.
pub struct Typed<T> {
    /// The input, the residual and the output's gradient.
    pub sources: [Vec<T>; 3],
    /// The output, and the gradients of the input and the residual.
    pub results: [Vec<T>; 3],
    rest: Outcome,
}

impl<T: Element> Typed<T> {
    pub fn new(mut rest: Outcome, data: &Data) -> Self {
        let results = [&mut rest.output, &mut rest.grad_input, &mut rest.grad_residual]
            .map(|values| narrowed(&std::mem::take(values)));
        Self {
            sources: [&data.input, &data.residual, &data.grad_output]
                .map(|values| narrowed(values)),
            results,
            rest,
        }
    }

    pub fn into_outcome(self) -> Outcome {
        let [output, grad_input, grad_residual] = self.results.map(|values| widened(&values));
        Outcome { output, grad_input, grad_residual, ..self.rest }
    }

    pub fn forward(&mut self, case: &Case, save_statistics: bool) -> (Pass, Slices<'_, T>) {
        let Self { sources: [input, residual, _], results: [output, ..], rest } = self;
        let mut slices = if case.in_place {
            Slices::in_place(output)
        } else {
            Slices::new(input).output(output)
        };
        if case.residual {
            slices = slices.residual(residual);
        }
        if case.running.is_some() {
            slices = slices.running(&mut rest.running_mean, &mut rest.running_var);
        }
        if save_statistics && case.kind != Kind::Batch {
            return (Pass::ForwardWithStatistics, slices.statistics_out(&mut rest.statistics));
        }
        (Pass::Forward, slices)
    }

    pub fn backward(&mut self, case: &Case) -> (Pass, Slices<'_, T>) {
        let Self {
            sources: [input, residual, grad_output],
            results: [_, grad_input, grad_residual],
            rest,
        } = self;
        let wanted = case.backward.unwrap_or_default();
        let mut slices = Slices::new(input).grad_output(grad_output);
        slices = if case.residual { slices.residual(residual) } else { slices };
        slices =
            if case.kind == Kind::Batch { slices } else { slices.statistics(&rest.statistics) };
        slices = if wanted.input { slices.grad_input(grad_input) } else { slices };
        slices = if wanted.residual { slices.grad_residual(grad_residual) } else { slices };
        slices = if wanted.scale { slices.grad_scale(&mut rest.grad_scale) } else { slices };
        slices = if wanted.bias { slices.grad_bias(&mut rest.grad_bias) } else { slices };
        (Pass::Backward(wanted), slices)
    }
}
