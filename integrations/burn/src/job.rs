//! One pass on burn's tensors. It is checked at once, and with fusion it runs later.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Cube, TensorMetadata};
use burn::tensor::{DType, Shape};
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, OperationFn, OperationIr, StreamId, TensorIr,
};
use burn_fusion::{Fusion, FusionBackend, FusionRuntime};
use gpunorm::{Access, Layer, Operand, Pass, Plan, Target, TensorDesc};

/// Why gpunorm's kernels cannot run. Nothing has been computed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// See [`is_supported`](crate::is_supported).
    #[error("all tensors must be on one wgpu device that compiles WGSL")]
    Device,
    /// A tensor has a type that the kernels lack.
    #[error("{0} is {1:?}; cast it to f32 or f16")]
    DType(Operand, DType),
    /// A residual or an addend has another shape than the input.
    #[error("{0} has the shape {1:?}, but the input has {2:?}")]
    Shape(Operand, Vec<usize>, Vec<usize>),
    /// An option would give wrong gradients.
    #[error("{0}")]
    Options(&'static str),
    /// The layer does not suit the tensors.
    #[error(transparent)]
    Layer(#[from] gpunorm::Error),
}

const DTYPES: [(DType, gpunorm::DType); 3] = [
    (DType::F32, gpunorm::DType::F32),
    (DType::F16, gpunorm::DType::F16),
    (DType::BF16, gpunorm::DType::BF16),
];

pub(crate) fn dtype_of(operand: Operand, dtype: DType) -> Result<gpunorm::DType, Error> {
    DTYPES
        .iter()
        .find(|pair| pair.0 == dtype)
        .map(|pair| pair.1)
        .ok_or(Error::DType(operand, dtype))
}

/// Tensors by what they are to the layer. The input comes first.
pub(crate) type Tensors<T = FloatTensor<Cube>> = Vec<(Operand, T)>;

pub(crate) fn find<T>(tensors: &[(Operand, T)], operand: Operand) -> Option<&T> {
    tensors.iter().find(|tensor| tensor.0 == operand).map(|tensor| &tensor.1)
}

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub layer: Layer,
    /// Strides are not known before it runs.
    pub tensor: TensorDesc,
    pub pass: Pass,
    pub target: Target,
    pub results: Tensors<(Shape, DType)>,
}

/// Runs a pass on those of the tensors that it reads, and returns all that it writes.
pub(crate) fn run(
    layer: &Layer,
    pass: Pass,
    target: &Target,
    given: Tensors,
) -> Result<Tensors, Error> {
    let shape = given[0].1.shape();
    let mut tensor = TensorDesc::nchw(gpunorm::DType::F32, &shape[..]);
    for (operand, own) in given.iter().filter(|own| own.0.is_tensor()) {
        if own.shape() != shape {
            return Err(Error::Shape(*operand, own.shape().to_vec(), shape.to_vec()));
        }
        tensor = tensor.with_dtype(*operand, dtype_of(*operand, own.dtype())?);
    }
    let plan = Plan::new(layer, &tensor, pass, target)?;
    let (mut reads, mut results) = (Vec::new(), Vec::new());
    for desc in plan.operands() {
        let operand = desc.operand;
        let dtype =
            DTYPES.iter().find(|pair| Some(pair.1) == desc.dtype).map_or(DType::F32, |pair| pair.0);
        let expected = desc.bytes() / dtype.size();
        if desc.access == Access::Write {
            results.push((
                operand,
                (if operand.is_tensor() { shape.clone() } else { [expected].into() }, dtype),
            ));
            continue;
        }
        let own = find(&given, operand).ok_or(gpunorm::Error::Missing(operand))?;
        let actual = own.shape().num_elements();
        if actual != expected {
            return Err(gpunorm::Error::Length { operand, expected, actual }.into());
        }
        reads.push((operand, own.clone()));
    }
    drop(given);
    Ok(Cube::run(
        Job { layer: layer.clone(), tensor, pass, target: target.clone(), results },
        reads,
    ))
}

/// `Cube` is one of two types, by burn's feature `fusion`.
pub(crate) trait RunsJobs: Backend {
    fn run(job: Job, reads: Tensors<FloatTensor<Self>>) -> Tensors<FloatTensor<Self>>;
}

impl<B: FusionBackend + RunsJobs> RunsJobs for Fusion<B> {
    fn run(job: Job, reads: Tensors<FloatTensor<Self>>) -> Tensors<FloatTensor<Self>> {
        let client = reads[0].1.client.clone();
        let (operands, inputs): (Vec<_>, Vec<_>) =
            reads.into_iter().map(|(operand, own)| (operand, own.into_ir())).unzip();
        let (results, outputs): (Vec<_>, Vec<_>) = (job.results.iter().cloned())
            .map(|(operand, (shape, dtype))| {
                (operand, TensorIr::uninit(client.create_empty_handle(), shape, dtype))
            })
            .unzip();
        let description = OperationIr::Custom(CustomOpIr::new("gpunorm", &inputs, &outputs));
        let operation = move |handles: &mut HandleContainer<
            <B::FusionRuntime as FusionRuntime>::FusionHandle,
        >| {
            let reads = operands
                .iter()
                .zip(&inputs)
                .map(|(&operand, own)| (operand, handles.get_float_tensor::<B>(own)))
                .collect();
            for (own, (_, result)) in outputs.iter().zip(B::run(job.clone(), reads)) {
                handles.register_float_tensor::<B>(&own.id, result);
            }
            Ok(())
        };
        results
            .into_iter()
            .zip(client.register(StreamId::current(), description, OperationFn(operation)))
            .collect()
    }
}
