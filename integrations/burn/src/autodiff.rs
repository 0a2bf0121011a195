//! Gives a forward pass its node in burn's graph, which runs gpunorm's backward pass.

use burn::backend::autodiff::NodeId;
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::NoCheckpointing};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::ops::FloatTensorOps;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Cube, TensorMetadata};
use gpunorm::{Layer, Operand, Pass, Target};

use crate::job::{self, Tensors, find};

pub(crate) type Tracked = FloatTensor<Autodiff<Cube>>;

/// What can have a gradient, and that gradient.
const PARENTS: [(Operand, Operand); 6] = [
    (Operand::Input, Operand::GradInput),
    (Operand::Residual, Operand::GradResidual),
    (Operand::Scale, Operand::GradScale),
    (Operand::Bias, Operand::GradBias),
    (Operand::Addend, Operand::GradAddend),
    (Operand::BroadcastAddend, Operand::GradBroadcastAddend),
];

/// A gradient gets the shape and the type of its tensor.
fn register(
    grads: &mut Gradients,
    node: NodeId,
    gradient: FloatTensor<Cube>,
    like: &FloatTensor<Cube>,
) {
    let gradient = if gradient.shape() == like.shape() {
        gradient
    } else {
        Cube::float_reshape(gradient, like.shape())
    };
    grads.register::<Cube>(node, Cube::float_cast(gradient, like.dtype().into()));
}

#[derive(Debug)]
struct OfOutput {
    layer: Layer,
    target: Target,
}

impl Backward<Cube, { PARENTS.len() }> for OfOutput {
    /// What the forward pass read, and its statistics.
    type State = (Tensors<NodeId>, Option<FloatTensor<Cube>>);

    fn backward(
        self,
        ops: Ops<Self::State, { PARENTS.len() }>,
        grads: &mut Gradients,
        checkpointer: &mut Checkpointer,
    ) {
        let (reads, statistics) = ops.state;
        let mut given: Tensors = reads
            .into_iter()
            .map(|(operand, id)| (operand, checkpointer.retrieve_node_output(id)))
            .collect();
        let [input, residual, scale, bias, addend, broadcast] = std::array::from_fn(|index| {
            ops.parents[index].is_some() && find(&given, PARENTS[index].0).is_some()
        });
        given.extend(statistics.map(|own| (Operand::Statistics, own)));
        given.push((Operand::GradOutput, grads.consume::<Cube>(&ops.node)));
        let layer = if addend || broadcast { self.layer.addend_gradients() } else { self.layer };
        let pass = Pass::Backward(gpunorm::Gradients { input, residual, scale, bias });
        let results = job::run(&layer, pass, &self.target, given.clone())
            .unwrap_or_else(|error| panic!("gpunorm's backward pass: {error}"));
        for (parent, (operand, gradient)) in ops.parents.into_iter().zip(PARENTS) {
            if let (Some(parent), Some(gradient), Some(like)) =
                (parent, find(&results, gradient), find(&given, operand))
            {
                register(grads, parent.id, gradient.clone(), like);
            }
        }
    }
}

/// `layer` does not write a sum, which has a node of its own.
pub(crate) fn track_output(
    layer: Layer,
    target: Target,
    reads: &Tensors<Tracked>,
    output: FloatTensor<Cube>,
    statistics: Option<FloatTensor<Cube>>,
) -> Tracked {
    // The input stands in for what is absent.
    let nodes = PARENTS.map(|(operand, _)| find(reads, operand).unwrap_or(&reads[0].1).node());
    match (OfOutput { layer, target }).prepare::<NoCheckpointing>(nodes).compute_bound().stateful()
    {
        OpsKind::Tracked(mut node) => {
            let reads =
                reads.iter().map(|(operand, own)| (*operand, node.checkpoint(own))).collect();
            node.finish((reads, statistics), output)
        }
        OpsKind::UnTracked(node) => node.finish(output),
    }
}

#[derive(Debug)]
struct OfSum([burn::tensor::DType; 2]);

impl Backward<Cube, 2> for OfSum {
    type State = ();

    fn backward(self, ops: Ops<(), 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = grads.consume::<Cube>(&ops.node);
        for (parent, dtype) in ops.parents.into_iter().zip(self.0) {
            if let Some(parent) = parent {
                grads.register::<Cube>(parent.id, Cube::float_cast(gradient.clone(), dtype.into()));
            }
        }
    }
}

pub(crate) fn track_sum(terms: [&Tracked; 2], sum: FloatTensor<Cube>) -> Tracked {
    OfSum(terms.map(|term| term.dtype()))
        .prepare::<NoCheckpointing>(terms.map(Tracked::node))
        .compute_bound()
        .stateless(sum)
}
