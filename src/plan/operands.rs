//! Gives each kernel its operands.

use std::ops::Range;

use smallvec::SmallVec;

use super::Target;
use super::addressing::Frame;
use super::kernel::{Flag, Role, Stage};
use super::memory::{Constants, Location, is_bound_as_chunk};
use super::step::Builder;
use super::tiling::{Tiler, Tiling};
use super::uniform::Numbers;
use crate::layer::Measure;
use crate::problem::Problem;
use crate::view::{Axis, View};
use crate::{Access, Activation, Operand, OperandDesc, Param};

/// Copies `len` elements, or without a source writes zeros.
pub(super) fn copy(
    source: Option<Location>,
    destination: Location,
    len: usize,
    target: &Target,
) -> Builder {
    let mut builder = Builder::new(Stage::Copy, Tiling::flat(Frame::flat(len), 1, target));
    let axes = [Axis { size: len, stride: 1 }];
    match source {
        Some(source) => builder.array(Role::Source, source, axes, false),
        None => builder.number(Role::Source, 0.0),
    }
    builder.array(Role::Destination, destination, axes, true);
    builder
}

/// Updates the running statistics of these sets, if the pass does that.
pub(super) fn update_running(
    problem: &Problem,
    target: &Target,
    sets: &Range<usize>,
    statistics: &Location,
) -> Option<Builder> {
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
            Location::of(problem.need(operand), sets.clone(), target).skip(sets.start),
            axes,
            true,
        );
    }
    Some(builder)
}

/// Joins a problem's given records to its running ones: by a `weight`, or else by merging them.
pub(super) fn blend(problem: &Problem, weight: Option<f32>, target: &Target) -> Builder {
    let len = problem.need(Operand::Statistics).view.extent;
    let mut builder = Builder::new(Stage::Blend, Tiling::flat(Frame::flat(len), 1, target));
    builder.flag(Flag::Smooths, weight.is_some());
    builder.numbers.momentum = weight.unwrap_or(0.0);
    for (role, operand) in
        [(Role::Partials, Operand::Statistics), (Role::Statistics, Operand::RunningStatistics)]
    {
        let location = Location::whole(problem.need(operand), target);
        builder.array(role, location, [Axis { size: len, stride: 1 }], role == Role::Statistics);
    }
    builder
}

/// How much of the formula a kernel evaluates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Evaluates {
    /// The terms of the sums for sets and parameters.
    Terms,
    /// The gradient of the input, to sum it.
    GradInput,
    Results,
}

/// Whether a reduction reads the residual, which it needs only for an activation's slope.
pub(super) fn reduces_residual(problem: &Problem) -> bool {
    problem.is_backward()
        && problem.layer.residual
        && problem.layer.activation != Activation::Identity
}

/// The tensors that a kernel reads and writes.
pub(super) fn tensors(
    problem: &Problem,
    evaluates: Evaluates,
) -> impl Iterator<Item = &OperandDesc> + Clone {
    problem.tensors().filter(move |desc| match desc.operand {
        Operand::Input | Operand::Addend | Operand::GradOutput => true,
        Operand::Residual if problem.is_backward() => reduces_residual(problem),
        Operand::GradSum => evaluates != Evaluates::Terms,
        _ => evaluates == Evaluates::Results,
    })
}

fn role_of(operand: Operand) -> Role {
    match operand {
        Operand::Input => Role::Input,
        Operand::Residual => Role::Residual,
        Operand::Output => Role::Output,
        Operand::GradOutput => Role::GradOutput,
        Operand::GradInput => Role::GradInput,
        Operand::GradResidual => Role::GradResidual,
        Operand::Addend => Role::Addend,
        Operand::Sum => Role::Sum,
        Operand::GradSum => Role::GradSum,
        Operand::GradAddend => Role::GradAddend,
        Operand::Scale => Role::Scale,
        Operand::Bias => Role::Bias,
        Operand::Mean => Role::Mean,
        Operand::Var => Role::Variance,
        Operand::BroadcastAddend => Role::BroadcastAddend,
        Operand::Lengths => Role::Lengths,
        _ => unreachable!("the schedule places {operand} itself"),
    }
}

impl Tiler<'_> {
    /// Starts a dispatch over the piece, with the tensors and parameters that it needs.
    pub fn begin(&self, stage: Stage, tiling: Tiling, evaluates: Evaluates) -> Builder {
        let Self { problem, target, piece } = self;
        let (layer, mut builder) = (&problem.layer, Builder::new(stage, tiling));
        for desc in tensors(problem, evaluates) {
            let location = Location::in_piece(desc, piece, target).skip(desc.view.offset);
            let (role, written) = (role_of(desc.operand), desc.access == Access::Write);
            if problem.image_width.is_some() {
                let how = (self.pixel_spread(desc.operand), desc.pixels);
                builder.pixels(role, location, how, desc.view.of_pixels(piece.whole), written);
            } else {
                let axes = (!desc.view.is_dense(piece.whole)).then(|| desc.view.axes(piece.whole));
                builder.tensor(role, location, axes, written);
            }
        }
        builder.flag(Flag::Backward, problem.is_backward());
        builder.flag(Flag::Centred, problem.centred());
        builder.flag(Flag::TinyEps, problem.has_tiny_eps());
        // Moments ignore the rest of the layer, so leaving it out lets layers share pipelines.
        if problem.is_backward() || evaluates == Evaluates::Results {
            self.add_formula(&mut builder);
        }
        if let Some(param) = &layer.broadcast_addend {
            self.add_param(&mut builder, Operand::BroadcastAddend, param);
        }
        if let Some(padding) = &problem.padding {
            self.add_small_array(&mut builder, Operand::Lengths);
            builder.position(padding.position.offset, padding.position.axes(piece.whole));
        }
        let activation = match layer.activation {
            Activation::LeakyRelu(slope) => [slope, 0.0],
            Activation::Clamp(low, high) => [low, high],
            _ => [0.0; 2],
        };
        builder.numbers =
            Numbers { eps: layer.eps, activation, momentum: 0.0, scale_offset: layer.scale_offset };
        builder
    }

    fn add_formula(&self, builder: &mut Builder) {
        let (problem, layer) = (self.problem, &self.problem.layer);
        builder.flag(Flag::Frozen, problem.frozen());
        builder.flag(Flag::L2, problem.measure() == Measure::Length);
        builder.flag(Flag::OffsetsScale, layer.scale_offset != 0.0);
        let activation = Flag::of(layer.activation);
        activation.into_iter().for_each(|flag| builder.flag(flag, true));
        for (operand, param) in layer.params() {
            match operand {
                // The gradients depend on the bias only through an activation.
                Operand::Bias if problem.is_backward() && activation.is_none() => {
                    builder.number(Role::Bias, 0.0)
                }
                Operand::BroadcastAddend => {}
                _ => self.add_param(builder, operand, param),
            }
        }
    }

    fn add_param(&self, builder: &mut Builder, operand: Operand, param: &Param) {
        match param {
            Param::Scalar(value) => builder.number(role_of(operand), *value),
            _ => self.add_small_array(builder, operand),
        }
    }

    fn add_small_array(&self, builder: &mut Builder, operand: Operand) {
        let Self { problem, target, piece } = self;
        let location = match problem.needs.get(operand) {
            Some(desc) if is_bound_as_chunk(problem, desc, target) => {
                Some(Location::whole(desc, target))
            }
            Some(desc) => Some(Location::in_piece(desc, piece, target)),
            None => Constants(&problem.layer).locate(operand),
        };
        let (location, view) = location.zip(problem.view(operand)).expect("it is given or held");
        self.add_array(builder, role_of(operand), &location, view);
    }

    /// Adds an array that is read.
    pub fn add_array(&self, builder: &mut Builder, role: Role, location: &Location, view: &View) {
        let axes: SmallVec<_, 4> = view.axes(self.piece.whole).collect();
        builder.array(role, location.skip(view.offset), axes, false);
    }
}
