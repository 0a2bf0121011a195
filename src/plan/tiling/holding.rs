//! How much of a set one invocation can keep in registers, and should.

use super::{SLOT_CLASSES, Tiler, slot_class};
use crate::plan::Strategy;
use crate::plan::kernel::{Flag, Flags, Shape};
use crate::plan::operands::{Evaluates, tensors};
use crate::{Activation, Operand};

/// What an invocation keeps of each vector.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub lanes: usize,
    pub ragged: bool,
    /// Registers for each element, besides the tensors'.
    pub extra_registers: usize,
    /// The scale or the bias differs between an invocation's vectors.
    pub parameters_vary: bool,
}

/// A team, and the vectors that each member holds.
#[derive(Clone, Copy)]
pub(super) struct Holding {
    pub team: usize,
    pub slots: usize,
}

impl Holding {
    /// Slots that are within `fewest` vectors for every member, as far as the size class tells.
    pub fn full_slots(self, fewest: usize) -> usize {
        let smaller = class_below(self.slots - 1).unwrap_or(0);
        if fewest == self.team * self.slots { self.slots } else { smaller.min(fewest / self.team) }
    }
}

fn class_below(slots: usize) -> Option<usize> {
    SLOT_CLASSES.into_iter().rfind(|&class| class <= slots)
}

impl Tiler<'_> {
    pub(super) fn is_forced(&self) -> bool {
        self.target.strategy == Strategy::Fused
    }

    /// The size of an element of each tensor that stays in registers between the reduction and the results.
    fn held_sizes(&self) -> impl Iterator<Item = usize> {
        tensors(self.problem, Evaluates::Terms).map(|desc| desc.element_size())
    }

    /// About how many instructions the layer's options add to each vector.
    pub(super) fn extra_instructions(&self, lanes: usize, parameters_vary: bool) -> usize {
        const DIVISION: usize = 14;
        let (problem, inner) = (self.problem, self.piece.size.inner);
        let activation = match problem.layer.activation {
            Activation::Identity => 0,
            Activation::Silu => 6,
            Activation::Gelu | Activation::GeluTanh => 16,
            _ => 2,
        };
        // Addresses take a division for each vector, or for each lane where a step falls inside one.
        let divisions = |step: usize| if step.is_multiple_of(lanes) { 1 } else { lanes };
        let parameters = if parameters_vary && inner > 1 { divisions(inner) } else { 0 };
        let padding = problem.padding.as_ref().map_or(0, |padding| {
            let steady =
                padding.position.axes(self.piece.whole).next().filter(|axis| axis.stride == 0);
            2 * divisions(steady.map_or(1, |axis| axis.size))
        });
        let strides = self.divisions();
        let passes = if problem.is_backward() { 2 } else { 1 };
        lanes * activation * passes + (parameters + padding + strides) * DIVISION
    }

    /// The most slots within this many registers, for a kernel that is to be quick to compile and run.
    fn lean_slots(&self, load: Load, registers: usize) -> usize {
        let Load { lanes, ragged, extra_registers, parameters_vary } = load;
        // An edge has masks, and usually comes with a loop.
        let edge = if ragged { 2 } else { 0 };
        let each = lanes * (self.held_sizes().count() + extra_registers) + 1;
        let by_code = self.target.tuning.extra_instructions
            / self.extra_instructions(lanes, parameters_vary).max(1);
        let loads_again = parameters_vary
            || self.problem.uses(Operand::Residual)
            || self.problem.uses(Operand::GradSum);
        let by_waits = if loads_again { self.target.tuning.slots_with_loads } else { usize::MAX };
        (registers / each).saturating_sub(edge).min(by_code).min(by_waits)
    }

    /// Vectors for each invocation to hold, up to `most`, if the team can grow to allow that.
    pub(super) fn preferred_slots(&self, load: Load, most: usize) -> usize {
        let comfortable = self
            .lean_slots(Load { ragged: false, ..load }, self.target.tuning.comfortable_registers);
        let possible = self.lean_slots(load, self.target.tuning.registers);
        class_below(most.min(comfortable).min(possible)).unwrap_or(1)
    }

    /// The largest team up to `wanted` that fits a workgroup `spacing` times, if its members can hold
    /// this many vectors.
    pub(super) fn holding(
        &self,
        vectors: usize,
        load: Load,
        wanted: usize,
        spacing: usize,
    ) -> Option<Holding> {
        let own = self.target.tuning;
        let capacity = if self.is_forced() { own.with_large_capacity() } else { own };
        let largest = self.target.largest_workgroup(capacity.largest_workgroup) / spacing;
        let team = Some(wanted.min(largest).min(capacity.fused_team)).filter(|&team| team > 0)?;
        let slots = slot_class(vectors.div_ceil(team))?;
        let vector_bytes = load.lanes * self.held_sizes().sum::<usize>();
        let is_lean = slots <= self.lean_slots(load, capacity.registers);
        let fits = spacing * vectors * vector_bytes <= own.workgroup_bytes
            && slots * vector_bytes <= own.invocation_bytes
            && (is_lean || (self.is_forced() && load.extra_registers == 0));
        fits.then_some(Holding { team, slots })
    }

    pub(super) fn holding_flags(&self, shape: Shape) -> Flags {
        let each = shape.slots * shape.lanes * self.held_sizes().count();
        let is_crowded =
            each > 64 || each * shape.workgroup > self.target.tuning.workgroup_bytes / 4;
        Flags::default().with(Flag::Repacks, is_crowded && self.held_sizes().any(|size| size < 4))
    }
}
