//! The tiny dispatches that move small arrays into and out of the table.

use std::ops::Range;

use super::{Step, Table, Window};
use crate::gpu::job::{Published, Transfer, port};
use crate::gpu::shader::Stage;
use crate::problem::{Access, Problem};
use crate::tensor::View;
use crate::{DType, Error, Moments, Operand, Param, Result, Target};

/// Part of one of the caller's arrays, and its place in the table.
pub(super) struct Array {
    operand: Operand,
    elements: Range<usize>,
    element_size: usize,
    at: usize,
    format: u32,
    factor: f32,
}

impl Array {
    pub fn words(operand: Operand, elements: Range<usize>, at: usize) -> Self {
        let element_size = if operand == Operand::Statistics { size_of::<Moments>() } else { 4 };
        Self { operand, elements, element_size, at, format: 0, factor: 0.0 }
    }

    pub fn published(self, format: Published, factor: f32) -> Self {
        Self { format: format as u32, factor, ..self }
    }
}

fn transfer(stage: Stage, target: &Target, first_port: usize, arrays: &[Array]) -> Step {
    let mut step = Step::new(stage, target);
    for (port, array) in (first_port..).zip(arrays) {
        let Array { operand, element_size, format, factor, .. } = *array;
        let view = View::dense(array.elements.end);
        let window = Window::new(operand, &view, element_size, array.elements.clone(), target);
        // The kernels count words, or halves of words.
        let item = element_size.min(4);
        let count = (array.elements.len() * element_size / item) as u32;
        step.job.ports[port].base =
            ((array.elements.start * element_size - window.bytes.start) / item) as u32;
        step.job.transfers[port] = Transfer { count, at: array.at as u32, format, factor };
        step.ports[port] = Some(window);
    }
    step.writes_table = stage == Stage::Gather;
    let items =
        step.job.transfers.iter().map(|transfer| transfer.count as usize).max().unwrap_or(0);
    step.spread(if stage == Stage::Gather { items.div_ceil(4) } else { items })
}

pub(super) fn gather(target: &Target, arrays: &[Array]) -> Step {
    transfer(Stage::Gather, target, 0, arrays)
}

pub(super) fn publish(target: &Target, arrays: &[Array]) -> Vec<Step> {
    arrays.chunks(2).map(|pair| transfer(Stage::Publish, target, port::RESULT, pair)).collect()
}

/// Brings the parameters that live in buffers into the table.
pub(super) fn gather_parameters(problem: &Problem, target: &Target, table: &Table) -> Vec<Step> {
    let in_buffers = Table::parameters(problem).filter(|&(operand, _)| problem.uses(operand));
    let arrays: Vec<_> = in_buffers
        .map(|(operand, len)| {
            let dtype = match problem.params().find(|param| param.0 == operand) {
                Some((_, Param::Buffer(dtype) | Param::BufferPerSample(dtype))) => *dtype,
                _ => DType::F32,
            };
            let words = Array::words(operand, 0..len, table.word_of(operand) / 4);
            Array { element_size: dtype.size(), format: dtype as u32, ..words }
        })
        .collect();
    arrays.chunks(3).map(|three| gather(target, three)).collect()
}

/// Writes out what the forward pass learned about some sets.
pub(super) fn publish_sets(
    problem: &Problem,
    target: &Target,
    table: &Table,
    sets: &Range<usize>,
) -> Vec<Step> {
    let array = |operand| Array::words(operand, sets.clone(), table.moments_at);
    let mut arrays = Vec::new();
    if let Some(running) = problem.running() {
        let variance = if running.unbiased {
            Published::RunningUnbiasedVariance
        } else {
            Published::RunningBiasedVariance
        };
        arrays.push(array(Operand::RunningMean).published(Published::RunningMean, running.weight));
        arrays.push(array(Operand::RunningVar).published(variance, running.weight));
    }
    if problem.computes_moments() && problem.uses(Operand::Statistics) {
        arrays.push(array(Operand::Statistics).published(Published::Words, 0.0));
    }
    publish(target, &arrays)
}

pub(super) fn publish_gradients(problem: &Problem, target: &Target, table: &Table) -> Vec<Step> {
    let gradients = [
        (Operand::GradScale, Published::ScaleGradient),
        (Operand::GradBias, Published::BiasGradient),
    ];
    let arrays = gradients.into_iter().filter_map(|(operand, format)| {
        let at = *table.arrays.get(operand)?;
        Some(Array::words(operand, 0..problem.need(operand).view.span, at).published(format, 0.0))
    });
    publish(target, &arrays.collect::<Vec<_>>())
}

/// An empty tensor has empty statistics and zero gradients.
pub(super) fn zero_results(problem: &Problem, target: &Target) -> Result<Vec<Step>> {
    let mut arrays = Vec::new();
    for (operand, need) in
        problem.needs.iter().filter(|(_, need)| need.access == Access::Write && need.view.span > 0)
    {
        if need.view.span > target.binding_bytes() / need.element_size {
            return Err(Error::TooLarge("the results for an empty tensor do not fit one binding"));
        }
        arrays.push(Array::words(operand, 0..need.view.span, 0).published(Published::Zeros, 0.0));
    }
    Ok(publish(target, &arrays))
}
