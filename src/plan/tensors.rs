//! Which tensors each stage of a pass reads and writes.

use super::kernel::Role;
use crate::problem::Problem;
use crate::{Activation, Operand};

type Tensors = Vec<(Role, Operand)>;

/// Whether a reduction reads the residual, which it needs only for an activation's slope.
pub(super) fn reduces_residual(problem: &Problem) -> bool {
    problem.is_backward()
        && problem.layer.residual
        && problem.layer.activation != Activation::Identity
}

/// What a reduction reads.
pub(super) fn reduced(problem: &Problem) -> Tensors {
    let mut tensors = vec![(Role::Input, Operand::Input)];
    tensors.extend(problem.is_backward().then_some((Role::GradOutput, Operand::GradOutput)));
    tensors.extend(reduces_residual(problem).then_some((Role::Residual, Operand::Residual)));
    tensors
}

pub(super) fn results(problem: &Problem) -> impl Iterator<Item = (Role, Operand)> {
    // The input's gradient comes last, because it may overwrite the output's.
    let all = [
        (Role::GradResidual, Operand::GradResidual),
        (Role::GradInput, Operand::GradInput),
        (Role::Output, Operand::Output),
    ];
    all.into_iter().filter(|&(_, operand)| problem.uses(operand))
}

/// What the elementwise stage reads and writes.
pub(super) fn all(problem: &Problem) -> Tensors {
    let mut tensors = reduced(problem);
    if !problem.is_backward() && problem.layer.residual {
        tensors.push((Role::Residual, Operand::Residual));
    }
    tensors.extend(results(problem));
    tensors
}
