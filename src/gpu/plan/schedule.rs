//! Orders the stages of a pass over the pieces of a tensor.

use super::step::Place;
use super::tiling::{Partials, Tiled};
use super::transfers::{self, Array};
use super::{Step, Table};
use crate::geometry::{Cut, Scope};
use crate::gpu::job::{self, port};
use crate::gpu::shader::Stage;
use crate::gpu::target::UNIT;
use crate::problem::Problem;
use crate::{Activation, Operand, Pass, Strategy, Target};

/// The table and the steps, or `None` if the pieces are too large for the limits.
pub(super) fn schedule(
    problem: &Problem,
    target: &Target,
    mut table: Table,
    cut: &Cut,
    piece_bytes: usize,
) -> Option<(Table, Vec<Step>)> {
    // The first cluster is the largest.
    let sets = if problem.frozen() { 0 } else { cut.sets(cut.cluster(0)).len() };
    let capacity = Table::capacity(target);
    if sets > capacity || (cut.cluster_len() == 1 && sets > piece_bytes / UNIT) {
        return None;
    }
    table.reserve_sets(sets, if problem.gradients().input { sets } else { 0 });
    let steps = transfers::gather_parameters(problem, target, &table);
    let capacity = capacity.min(table.partials_at.saturating_add(piece_bytes / UNIT));
    let mut schedule = Schedule { problem, target, table, steps, capacity, mailbox_entries: 0 };
    for cluster in 0..cut.clusters() {
        schedule.cluster(cut, cluster)?;
    }
    let Schedule { mut table, mut steps, mailbox_entries, .. } = schedule;
    steps.extend(transfers::publish_gradients(problem, target, &table));
    if mailbox_entries > 0 {
        let start = (table.len * UNIT).next_multiple_of(target.alignment());
        table.mailbox = start..start + mailbox_entries * UNIT;
    }
    (table.scratch_bytes() <= target.binding_bytes()).then_some((table, steps))
}

struct Schedule<'a> {
    problem: &'a Problem,
    target: &'a Target,
    table: Table,
    steps: Vec<Step>,
    /// The most entries that the table may grow to.
    capacity: usize,
    mailbox_entries: usize,
}

type Ports = Vec<(usize, Operand)>;

impl Schedule<'_> {
    fn cluster(&mut self, cut: &Cut, index: usize) -> Option<()> {
        let Self { problem, target, .. } = *self;
        let sets = cut.sets(cut.cluster(index));
        let places = cut.cluster(index).map(|index| {
            let piece = cut.piece(index);
            Place { problem, target, piece, first_set: piece.sets().start - sets.start }
        });
        if problem.uses(Operand::Statistics) && !problem.computes_moments() {
            let statistics = Array::words(Operand::Statistics, sets.clone(), self.table.moments_at);
            self.steps.push(transfers::gather(target, &[statistics]));
        }
        let only_place = places.clone().next().filter(|_| cut.cluster_len() == 1);
        if let Some((place, fused)) =
            only_place.and_then(|place| Some((place, self.fused_step(&place)?)))
        {
            self.fuse(&place, fused)?;
        } else {
            for place in places.clone() {
                self.reduce(&place)?;
            }
            // Backwards, so that what was read last is still at hand.
            for place in places.rev() {
                self.apply(&place)?;
            }
        }
        self.steps.extend(transfers::publish_sets(problem, target, &self.table, &sets));
        Some(())
    }

    fn push(&mut self, step: Step) -> Option<()> {
        let fits =
            step.windows().all(|(_, window)| window.bytes.len() <= self.target.binding_bytes());
        (fits && self.table.len <= self.capacity).then(|| self.steps.push(step))
    }

    fn push_tiled(&mut self, tiled: Tiled) -> Option<Partials> {
        self.table.reserve_partials(tiled.partials.len());
        self.push(tiled.step)?;
        Some(tiled.partials)
    }

    /// Whether the results depend on a reduction over each set.
    fn reduces_sets(&self) -> bool {
        self.problem.computes_moments()
            || (self.problem.gradients().input && !self.problem.frozen())
    }

    /// What a reduction reads.
    fn reduced_ports(&self) -> Ports {
        let Problem { layer, .. } = self.problem;
        let mut ports = vec![(port::INPUT, Operand::Input)];
        if self.problem.is_backward() {
            ports.push((port::GRADIENT, Operand::GradOutput));
            if layer.residual && layer.activation != Activation::Identity {
                ports.push((port::RESIDUAL, Operand::Residual));
            }
        }
        ports
    }

    fn result_ports(&self) -> Ports {
        let all = [
            (port::SECOND_RESULT, Operand::GradResidual),
            (port::RESULT, Operand::GradInput),
            (port::RESULT, Operand::Output),
        ];
        all.into_iter().filter(|&(_, operand)| self.problem.uses(operand)).collect()
    }

    /// What the elementwise stage reads and writes.
    fn applied_ports(&self) -> Ports {
        let mut ports = self.reduced_ports();
        if !self.problem.is_backward() && self.problem.layer.residual {
            ports.push((port::RESIDUAL, Operand::Residual));
        }
        ports.extend(self.result_ports());
        ports
    }

    fn fused_step(&self, place: &Place) -> Option<Tiled> {
        let ports = self.applied_ports();
        let possible = self.reduces_sets()
            && self.problem.pass != Pass::Statistics
            && ports.len() < self.target.storage_buffers();
        if !possible || self.target.strategy == Strategy::Split {
            return None;
        }
        place.fused(&self.table, &ports).or_else(|| place.cooperative(&self.table, &ports))
    }

    fn fuse(&mut self, place: &Place, mut fused: Tiled) -> Option<()> {
        let tiling = fused.step.job.tiling;
        let has_partials = fused.partials.len() > 0;
        if self.problem.sums_parameters() && !has_partials {
            // First, because the fused kernel may overwrite the gradient that this reads.
            self.sum_parameters_apart(place)?;
        }
        let seams = (tiling.seams_apart != 0)
            .then(|| place.seams(&self.table, &self.applied_ports(), tiling));
        let keeps_sets = seams.is_some()
            || (self.problem.computes_moments() && self.problem.uses(Operand::Statistics))
            || self.problem.running().is_some();
        fused.step.job.tiling.keeps_sets = keeps_sets.into();
        fused.step.writes_table = keeps_sets || has_partials;
        if fused.step.kernel.stage == Stage::Cooperative {
            let mut clear = Step::new(Stage::ClearMailbox, self.target);
            clear.job.tiling = tiling;
            self.mailbox_entries = self.mailbox_entries.max(tiling.workgroups as usize);
            self.push(clear.spread(tiling.workgroups as usize * 4))?;
            // The mailbox is written, and is part of the same buffer.
            fused.step.writes_table = true;
        }
        let partials = self.push_tiled(fused)?;
        if let Some(seams) = seams {
            self.push(seams)?;
        }
        if has_partials { self.merge_parameters(place, partials) } else { Some(()) }
    }

    fn reduce(&mut self, place: &Place) -> Option<()> {
        let parameters = self.problem.sums_parameters();
        // In layer norm, sets lie along rows and parameters down columns.
        let together = parameters && place.piece.whole.scope != Scope::Row;
        if parameters && !together {
            self.sum_parameters_apart(place)?;
        }
        if !self.reduces_sets() && !together {
            return Some(());
        }
        let mut reduction = place.reduction(&self.table, &self.reduced_ports(), together);
        let sets_at = place.first_set
            + if self.problem.is_backward() { self.table.sums_at } else { self.table.moments_at };
        let opens = place.piece.opens_sets();
        if !together && opens && reduction.partials.len() == place.piece.sets().len() {
            // With one partial per set there is nothing to merge.
            reduction.step.job.tiling.partials_at = sets_at as u32;
            return self.push(reduction.step);
        }
        let partials = self.push_tiled(reduction)?;
        if self.reduces_sets() {
            let size = place.piece.size;
            let (rows, result_stride) = match place.piece.whole.scope {
                Scope::Row => (size.samples * size.outer, 1),
                Scope::Sample => (size.samples, place.piece.whole.size.groups),
                Scope::Batch => (1, 0),
            };
            self.merge(place, partials, [rows, size.groups], [sets_at, result_stride], opens)?;
        }
        if together { self.merge_parameters(place, partials) } else { Some(()) }
    }

    fn sum_parameters_apart(&mut self, place: &Place) -> Option<()> {
        let partials =
            self.push_tiled(place.reduction(&self.table, &self.reduced_ports(), true))?;
        self.merge_parameters(place, partials)
    }

    fn merge_parameters(&mut self, place: &Place, partials: Partials) -> Option<()> {
        let Problem { layer, .. } = self.problem;
        let (origin, size) = (place.piece.origin, place.piece.size);
        let mut done = None;
        for (operand, param) in
            [(Operand::GradScale, &layer.scale), (Operand::GradBias, &layer.bias)]
        {
            let Some(&at) = self.table.arrays.get(operand).filter(|&&at| done != Some(at)) else {
                continue;
            };
            done = Some(at);
            let stride = self.problem.sample_stride(param);
            let rows = if stride == 0 { 1 } else { size.samples };
            let opens =
                origin.outer == 0 && origin.inner == 0 && (stride != 0 || origin.samples == 0);
            let at = at + origin.samples * stride + place.piece.first_channel();
            self.merge(place, partials, [rows, size.channels()], [at, stride], opens)?;
        }
        Some(())
    }

    /// Merges partials into `rows` by `per_row` results, which start at `at` with rows `stride` apart.
    fn merge(
        &mut self,
        place: &Place,
        partials: Partials,
        [rows, per_row]: [usize; 2],
        [at, stride]: [usize; 2],
        opens: bool,
    ) -> Option<()> {
        let merge = job::Merge {
            results: (rows * per_row) as u32,
            results_per_row: per_row as u32,
            parts: (partials.lines / rows) as u32,
            span: (partials.width / per_row) as u32,
            results_at: at as u32,
            result_stride: stride as u32,
            accumulates: (!opens).into(),
            unused: 0,
        };
        self.push(place.merge(&self.table, merge)?)
    }

    fn apply(&mut self, place: &Place) -> Option<()> {
        let ports = self.applied_ports();
        if self.result_ports().is_empty() {
            return Some(());
        }
        if ports.len() < self.target.storage_buffers() {
            return self.push(place.elementwise(&self.table, &ports));
        }
        // Too few bindings: each result starts as a copy of the gradient and is updated in place.
        for result in self.result_ports() {
            let copy = place.step(
                Stage::CopyGradient,
                &self.table,
                &[(port::GRADIENT, Operand::GradOutput), result],
            );
            self.push(copy.spread(place.units()))?;
            let mut ports = self.reduced_ports();
            ports.retain(|&(port, _)| port != port::GRADIENT);
            ports.extend([(port::GRADIENT, result.1), result]);
            self.push(place.elementwise(&self.table, &ports))?;
        }
        Some(())
    }
}
