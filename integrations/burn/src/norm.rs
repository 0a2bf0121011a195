//! Any of gpunorm's layers as a function of burn's tensors.

use burn::backend::{
    BackendTensor, DispatchAutodiffContext, DispatchTensor, DispatchTensorKind, TensorMetadata,
};
use burn::tensor::{Device, Tensor};
use gpunorm::{Access, Activation, Gradients, Layer, Operand, Param, Pass, TensorDesc};

use crate::autodiff::{Tracked, track_output, track_sum};
use crate::job::{self, Error, Tensors, dtype_of, find};
use crate::launch::{client_of, target_of};

/// A [`Layer`] with burn's tensors as its weights and its fused options. Each of them can have a gradient.
/// Instance, batch and group norm have their channels on axis 1. A call uses it up, and it is cheap to make again.
#[derive(Clone, Debug)]
#[must_use]
pub struct Norm {
    layer: Layer,
    given: Tensors<DispatchTensor>,
    devices: Vec<Device>,
}

/// What a forward pass wrote.
pub(crate) struct Results<const D: usize> {
    pub output: Tensor<D>,
    sum: Option<Tensor<D>>,
    /// The four words of each set's `Moments`.
    pub statistics: Option<Tensor<1>>,
}

/// A list has a value for each channel, and a higher rank broadcasts. A type that is not supported is refused
/// later.
fn param<const P: usize>(tensor: &Tensor<P>) -> Param {
    let flat =
        Param::Buffer(dtype_of(Operand::Scale, tensor.dtype()).unwrap_or(gpunorm::DType::F32));
    if P == 1 { flat } else { flat.shape(tensor.dims()) }
}

impl Norm {
    /// Takes the layer's kind, `eps`, activation, scale offset, and any values that it holds.
    pub fn new(layer: Layer) -> Self {
        Self { layer, given: Vec::new(), devices: Vec::new() }
    }

    /// Batch norm with given statistics, which get no gradient.
    pub fn batch(mean: Tensor<1>, var: Tensor<1>, eps: f32) -> Self {
        let norm = Self::new(Layer::batch(param(&mean), param(&var)).eps(eps));
        norm.with(Operand::Mean, mean.detach(), |layer| layer).with(
            Operand::Var,
            var.detach(),
            |layer| layer,
        )
    }

    /// Applies an activation in the same pass.
    pub fn activation(self, activation: Activation) -> Self {
        Self { layer: self.layer.activation(activation), ..self }
    }

    /// A list with a value for each channel, or a tensor of the input's rank that broadcasts. Other ranks are
    /// taken as by [`Param::shape`].
    pub fn scale<const P: usize>(self, scale: Tensor<P>) -> Self {
        let param = param(&scale);
        self.with(Operand::Scale, scale, |layer| layer.scale(param))
    }

    /// As for [`scale`](Self::scale).
    pub fn bias<const P: usize>(self, bias: Tensor<P>) -> Self {
        let param = param(&bias);
        self.with(Operand::Bias, bias, |layer| layer.bias(param))
    }

    /// Added after the norm, before the activation.
    pub fn residual<const D: usize>(self, residual: Tensor<D>) -> Self {
        self.with(Operand::Residual, residual, Layer::residual)
    }

    /// Added before the statistics, as a time embedding is. It broadcasts as a scale does.
    pub fn broadcast_addend<const P: usize>(self, addend: Tensor<P>) -> Self {
        let param = param(&addend);
        self.with(Operand::BroadcastAddend, addend, |layer| layer.broadcast_addend(param))
    }

    fn with<const P: usize>(
        mut self,
        operand: Operand,
        tensor: Tensor<P>,
        declare: impl FnOnce(Layer) -> Layer,
    ) -> Self {
        self.given.retain(|own| own.0 != operand);
        self.devices.push(tensor.device());
        self.given.push((operand, tensor.into_dispatch()));
        Self { layer: declare(self.layer), ..self }
    }

    /// The result has the input's type, and its axes lie in memory in the same order.
    ///
    /// # Errors
    /// Whatever keeps the kernels from running on these tensors.
    pub fn forward<const D: usize>(self, input: Tensor<D>) -> Result<Tensor<D>, Error> {
        Ok(self.run(input, false)?.output)
    }

    /// Normalizes `input + stream`, and returns that sum too, in the stream's type.
    ///
    /// # Errors
    /// As for [`forward`](Self::forward), or if there are lengths or a broadcast addend.
    pub fn add_and_forward<const D: usize>(
        self,
        input: Tensor<D>,
        stream: Tensor<D>,
    ) -> Result<(Tensor<D>, Tensor<D>), Error> {
        if self.layer.has_lengths() || find(&self.given, Operand::BroadcastAddend).is_some() {
            return Err(Error::Options(
                "a sum cannot have lengths or a broadcast addend; add the stream first",
            ));
        }
        let Results { output, sum, .. } =
            self.with(Operand::Addend, stream, Layer::addend).run(input, false)?;
        Ok((output, sum.expect("an addend's sum is written")))
    }

    /// A backward pass could not return an error. This also says whether it reads statistics.
    fn check_backward(&self, shape: &[usize]) -> Result<bool, Error> {
        let [scale, bias] =
            [Operand::Scale, Operand::Bias].map(|own| find(&self.given, own).is_some());
        let pass = Pass::Backward(Gradients { scale, bias, ..Gradients::INPUT });
        let layer = self.layer.clone();
        let layer = if find(&self.given, Operand::BroadcastAddend).is_some() {
            layer.addend_gradients()
        } else {
            layer
        };
        let operands = layer.operands(&TensorDesc::nchw(gpunorm::DType::F32, shape), pass)?;
        if operands
            .iter()
            .any(|desc| desc.operand == Operand::GradSum || desc.access == Access::Update)
        {
            return Err(Error::Options(
                "leave out the layer's `sum` and `accumulate_gradients`: `add_and_forward` writes the sum, and burn accumulates",
            ));
        }
        Ok(operands.iter().any(|desc| desc.operand == Operand::Statistics))
    }

    pub(crate) fn run<const D: usize>(
        self,
        input: Tensor<D>,
        wants_statistics: bool,
    ) -> Result<Results<D>, Error> {
        let has_statistics = self.check_backward(&input.dims())?;
        let device = input.device().without_autodiff();
        let is_on_one = self.devices.into_iter().all(|own| own.without_autodiff() == device);
        let target = target_of(&client_of(&device).filter(|_| is_on_one).ok_or(Error::Device)?);
        let (mut autodiff, mut reads) =
            (DispatchAutodiffContext::Disabled, Tensors::<Tracked>::new());
        for (operand, tensor) in
            [(Operand::Input, input.into_dispatch())].into_iter().chain(self.given)
        {
            dtype_of(operand, tensor.dtype())?;
            if tensor.autodiff != DispatchAutodiffContext::Disabled {
                autodiff = tensor.autodiff;
            }
            reads.push((operand, unwrapped(tensor.kind)?));
        }

        let saves =
            (wants_statistics || reads.iter().any(|own| own.1.is_tracked())) && has_statistics;
        let pass = if saves { Pass::ForwardWithStatistics } else { Pass::Forward };
        let addend = find(&reads, Operand::Addend);
        let layer = if addend.is_some() { self.layer.clone().sum() } else { self.layer.clone() };
        let primitives =
            reads.iter().map(|(operand, own)| (*operand, own.primitive().clone())).collect();
        let mut results = job::run(&layer, pass, &target, primitives)?;
        let mut take =
            |operand| results.extract_if(.., |own| own.0 == operand).next().map(|own| own.1);
        let (output, sum, statistics) = (
            take(Operand::Output).expect("a forward pass has an output"),
            take(Operand::Sum),
            take(Operand::Statistics),
        );

        let plain = |own| DispatchTensor {
            kind: DispatchTensorKind::Cube(BackendTensor::Float(own)),
            autodiff: DispatchAutodiffContext::Disabled,
        };
        let tracked = |own| {
            let kind = DispatchTensorKind::Cube(BackendTensor::Autodiff(own));
            DispatchTensor { kind: DispatchTensorKind::Autodiff(kind.into()), autodiff }
        };
        let (output, sum, statistics) = if autodiff == DispatchAutodiffContext::Disabled {
            (plain(output), sum.map(plain), statistics.map(plain))
        } else {
            (
                tracked(track_output(self.layer, target, &reads, output, statistics.clone())),
                sum.zip(addend).map(|(sum, addend)| tracked(track_sum([&reads[0].1, addend], sum))),
                statistics.map(|own| tracked(Tracked::new(own))),
            )
        };
        Ok(Results {
            output: Tensor::from_dispatch(output),
            sum: sum.map(Tensor::from_dispatch),
            statistics: statistics.map(Tensor::from_dispatch),
        })
    }
}

/// A tensor without autodiff becomes a constant.
fn unwrapped(kind: DispatchTensorKind) -> Result<Tracked, Error> {
    match kind {
        DispatchTensorKind::Autodiff(inner) => unwrapped(*inner),
        DispatchTensorKind::Cube(BackendTensor::Autodiff(tensor)) => Ok(tensor),
        DispatchTensorKind::Cube(BackendTensor::Float(tensor)) => Ok(Tracked::new(tensor)),
        _ => Err(Error::Device),
    }
}
