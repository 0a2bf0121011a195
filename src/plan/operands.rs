//! Gives each kernel its operands.

use std::ops::Range;

use super::Target;
use super::addressing::Frame;
use super::kernel::{Flag, Format, Role, Stage};
use super::memory::{Array, Constants, Location, Scratch};
use super::step::{Builder, Step};
use super::tiling::Tiling;
use super::uniform::Numbers;
use crate::Access;
use crate::geometry::Piece;
use crate::operand::OperandMap;
use crate::problem::Problem;
use crate::tensor::Axis;
use crate::{Activation, Operand, Param};

/// Where the layer's parameters lie.
pub(super) struct Operands<'a> {
    problem: &'a Problem,
    target: &'a Target,
    parameters: OperandMap<Location>,
}

/// Copies `len` elements, or without a source writes zeros.
pub(super) fn copy(
    source: Option<Location>,
    destination: Location,
    len: usize,
    target: &Target,
) -> Step {
    let mut builder = Builder::new(Stage::Copy, Tiling::flat(Frame::flat(len), 1, target));
    let axes = [Axis { size: len, stride: 1 }];
    match source {
        Some(source) => builder.array(Role::Source, source, axes, false),
        None => builder.number(Role::Source, 0.0),
    }
    builder.array(Role::Destination, destination, axes, true);
    builder.finish(target)
}

/// Updates the running statistics of these sets, if the pass does that.
pub(super) fn update_running(
    problem: &Problem,
    target: &Target,
    sets: &Range<usize>,
    statistics: &Location,
) -> Option<Step> {
    let running = problem.running()?;
    let mut builder =
        Builder::new(Stage::UpdateRunning, Tiling::flat(Frame::flat(sets.len()), 1, target));
    builder.flag(Flag::Unbiased, running.unbiased);
    builder.numbers.momentum = running.weight;
    let axes = [Axis { size: sets.len(), stride: 1 }];
    builder.array(Role::Statistics, statistics.skip(sets.start), axes, false);
    for (role, operand) in
        [(Role::RunningMean, Operand::RunningMean), (Role::RunningVariance, Operand::RunningVar)]
    {
        builder.array(
            role,
            Location::of(problem, operand, sets.clone(), target).skip(sets.start),
            axes,
            true,
        );
    }
    Some(builder.finish(target))
}

impl<'a> Operands<'a> {
    /// Binds each parameter where it is.
    pub fn new(problem: &'a Problem, target: &'a Target, constants: &Constants) -> Self {
        let mut parameters = OperandMap::default();
        for (operand, origin) in constants.starts() {
            parameters.insert(
                operand,
                Location { array: Array::Constants, format: Format::WORD, origin },
            );
        }
        for operand in Operand::PARAMETERS.into_iter().filter(|&operand| problem.uses(operand)) {
            parameters.insert(operand, Location::whole(problem, operand, target));
        }
        Self { problem, target, parameters }
    }

    /// Moves the parameters into the scratch, so that one binding serves for them all.
    pub fn stage(&mut self, constants: &Constants, scratch: &mut Scratch) -> Vec<Step> {
        let mut copies = Vec::new();
        let mut copy_in = |array: Array, bytes: usize| {
            let (source, words) =
                (Location { array, format: Format::WORD, origin: 0 }, bytes.div_ceil(4));
            let destination = scratch.push(Format::WORD, words);
            copies.push(copy(Some(source), destination.clone(), words, self.target));
            destination.origin * 4
        };
        let constants_at =
            (constants.bytes > 0).then(|| copy_in(Array::Constants, constants.bytes));
        for operand in Operand::PARAMETERS {
            let Some(location) = self.parameters.get_mut(operand) else { continue };
            let start = match std::mem::replace(&mut location.array, Array::Scratch) {
                Array::Operand(window) => {
                    copy_in(Array::Operand(window.clone()), window.bytes.len())
                }
                _ => constants_at.unwrap_or(0),
            };
            location.origin += start / location.format.size();
        }
        copies
    }

    /// Starts a dispatch over a piece, with these tensors and the parameters that its pass needs.
    pub fn begin(
        &self,
        stage: Stage,
        tiling: Tiling,
        piece: &Piece,
        tensors: &[(Role, Operand)],
    ) -> Builder {
        let Problem { layer, .. } = self.problem;
        let mut builder = Builder::new(stage, tiling);
        for &(role, operand) in tensors {
            self.add_tensor(&mut builder, piece, role, operand);
        }
        builder.flag(Flag::Backward, self.problem.is_backward());
        builder.flag(Flag::Centred, self.problem.centred());
        builder.flag(Flag::TinyEps, self.problem.has_tiny_eps());
        // Moments ignore the rest of the layer, so leaving it out lets layers share pipelines.
        if self.problem.is_backward() || stage != Stage::ComputeMeanVar {
            self.add_formula(&mut builder);
        }
        if let (Some(padding), Some(lengths)) =
            (self.problem.padding, self.parameters.get(Operand::Lengths))
        {
            let size = self.problem.geometry.size;
            let by_sample = [
                Axis { size: size.sample_len(), stride: 0 },
                Axis { size: size.samples, stride: 1 },
            ];
            builder.array(Role::Lengths, lengths.clone(), by_sample, false);
            builder.position([
                Axis { size: padding.step, stride: 0 },
                Axis { size: padding.steps, stride: 1 },
            ]);
        }
        let activation = match layer.activation {
            Activation::LeakyRelu(slope) => [slope, 0.0],
            Activation::Clamp(low, high) => [low, high],
            _ => [0.0; 2],
        };
        builder.numbers = Numbers { eps: layer.eps, activation, momentum: 0.0 };
        builder
    }

    pub fn add_tensor(&self, builder: &mut Builder, piece: &Piece, role: Role, operand: Operand) {
        let need = self.problem.need(operand);
        let location = Location::of(self.problem, operand, piece.elements(), self.target);
        // With too few bindings, a result holds the incoming gradient until it is overwritten.
        let written = need.access == Access::Write && role != Role::GradOutput;
        builder.tensor(role, location, &need.view, written);
    }

    fn add_formula(&self, builder: &mut Builder) {
        let (problem, size) = (self.problem, self.problem.geometry.size);
        builder.flag(Flag::Frozen, problem.frozen());
        let activation = Flag::of(problem.layer.activation);
        activation.into_iter().for_each(|flag| builder.flag(flag, true));
        for (operand, param) in problem.params() {
            let role = match operand {
                Operand::Scale => Role::Scale,
                Operand::Bias => Role::Bias,
                Operand::Mean => Role::Mean,
                _ => Role::Variance,
            };
            // The gradients depend on the bias only through an activation.
            let is_idle = role == Role::Bias && problem.is_backward() && activation.is_none();
            match (self.parameters.get(operand).filter(|_| !is_idle), param) {
                (Some(location), _) => {
                    let axes = size.axes([problem.sample_stride(param), 0, size.group, 1, 0]);
                    builder.array(role, location.clone(), axes, false);
                }
                (None, Param::Scalar(value)) => builder.number(role, *value),
                (None, _) => builder.number(role, 0.0),
            }
        }
    }

    /// Adds an array with a record for each set, to be read.
    pub fn add_records(&self, builder: &mut Builder, role: Role, records: Location) {
        let geometry = self.problem.geometry;
        let (per_sample, per_row) = geometry.set_strides();
        builder.array(role, records, geometry.size.axes([per_sample, per_row, 1, 0, 0]), false);
    }
}
