//! Orders the stages of a pass over the pieces of a tensor.

use std::ops::Range;

use super::addressing::Frame;
use super::kernel::{Flag, Format, Role, Stage};
use super::memory::{Array, Constants, Location, Scratch, VECTOR_BYTES};
use super::operands::{Operands, copy, update_running};
use super::step::{Builder, Step};
use super::tiling::{Partials, Tiler, Tiling};
use super::totals::{Merge, Share, Totals};
use super::{Strategy, Target, tensors};
use crate::Access;
use crate::Operand;
use crate::geometry::{Cut, Scope, Spanned};
use crate::problem::Problem;

/// Why a schedule is not possible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Misfit {
    /// An array is past one binding, so the pieces must be smaller.
    Size,
    /// A dispatch has too many bindings, so the small arrays must be staged.
    Bindings,
}

type Fits<T = ()> = Result<T, Misfit>;

pub(super) struct Schedule<'a> {
    problem: &'a Problem,
    target: &'a Target,
    cut: &'a Cut,
    /// Small arrays are copied into and out of the scratch, so that they need one binding in all.
    is_staged: bool,
    /// The most scratch that a piece may take for itself.
    piece_bytes: usize,
    operands: Operands<'a>,
    gradients: Vec<Totals>,
    scratch: Scratch,
    steps: Vec<Step>,
}

/// The records of the sets that are being worked on, each array indexed by a set's number.
struct Records {
    statistics: Option<Location>,
    sums: Option<Location>,
}

impl<'a> Schedule<'a> {
    /// The dispatches, and the bytes of scratch that they need.
    pub fn run(
        (problem, target, constants): (&'a Problem, &'a Target, &Constants),
        cut: &'a Cut,
        is_staged: bool,
        piece_bytes: usize,
    ) -> Fits<(Vec<Step>, usize)> {
        let (mut operands, mut scratch) =
            (Operands::new(problem, target, constants), Scratch::default());
        let steps = if is_staged { operands.stage(constants, &mut scratch) } else { Vec::new() };
        let mut gradients = Vec::new();
        for (role, operand, param) in [
            (Role::GradScale, Operand::GradScale, &problem.layer.scale),
            (Role::GradBias, Operand::GradBias, &problem.layer.bias),
        ] {
            if problem.uses(operand) {
                let (home, len) =
                    (Location::whole(problem, operand, target), problem.param_len(param));
                let spanned: Spanned =
                    [problem.sample_stride(param) == 0, true, false, false, true];
                let over = (cut, spanned, cut.pieces() == 1);
                gradients.push(Totals::new(role, home, len, over, &mut scratch, target));
            }
        }
        let mut schedule = Self {
            problem,
            target,
            cut,
            is_staged,
            piece_bytes,
            operands,
            gradients,
            scratch,
            steps,
        };
        for index in 0..cut.clusters() {
            let before = schedule.scratch.used;
            schedule.cluster(cut.cluster(index))?;
            schedule.scratch.used = before;
        }
        let last = schedule.gradients.iter().filter_map(Totals::last_merge).collect();
        schedule.merge(last)?;
        Ok((schedule.steps, schedule.scratch.most))
    }

    fn push(&mut self, step: Step) -> Fits {
        let most = self.target.binding_bytes();
        let is_long =
            |array: &Array| matches!(array, Array::Operand(window) if window.bytes.len() > most);
        if step.binding_count() > self.target.storage_buffers() {
            return Err(Misfit::Bindings);
        }
        if self.scratch.most > most || step.arrays.iter().flatten().any(is_long) {
            return Err(Misfit::Size);
        }
        self.steps.push(step);
        Ok(())
    }

    fn tiler(&self, piece: usize) -> Tiler<'a> {
        Tiler { problem: self.problem, target: self.target, piece: self.cut.piece(piece) }
    }

    /// Whether the results depend on a reduction over each set.
    fn reduces_sets(&self) -> bool {
        self.problem.computes_moments() || self.problem.computes_sums()
    }

    /// Does all the work on pieces that hold whole sets between them.
    fn cluster(&mut self, pieces: Range<usize>) -> Fits {
        let Self { problem, target, cut, .. } = *self;
        let sets = cut.sets(pieces.clone());
        let fused = (pieces.len() == 1).then(|| self.fused_tiling(pieces.start)).flatten();
        // A fused kernel keeps its sets to itself, unless a later dispatch needs them.
        let stores_sets =
            fused.is_none_or(|(_, tiling)| leaves_edges(&tiling)) && self.reduces_sets();
        let backward = problem.is_backward();
        let needs_statistics = problem.running().is_some() || (stores_sets && !backward);
        let (needs_sums, mut copies_out) = (stores_sets && backward, Vec::new());
        let records = Records {
            statistics: self.place_records(
                Operand::Statistics,
                needs_statistics,
                &sets,
                &mut copies_out,
            )?,
            sums: self.place_records(Operand::GradientSums, needs_sums, &sets, &mut copies_out)?,
        };

        match fused {
            Some((stage, tiling)) => self.fuse(pieces.start, stage, tiling, &records)?,
            None => self.split(pieces, &sets, &records)?,
        }
        let update = records
            .statistics
            .and_then(|statistics| update_running(problem, target, &sets, &statistics));
        copies_out.into_iter().chain(update).try_for_each(|step| self.push(step))
    }

    /// Finds a place for the sets' records, if the caller gives them or the pass needs them. A copy
    /// that must follow the work goes into `copies_out`.
    fn place_records(
        &mut self,
        operand: Operand,
        is_needed: bool,
        sets: &Range<usize>,
        copies_out: &mut Vec<Step>,
    ) -> Fits<Option<Location>> {
        let Self { problem, target, .. } = *self;
        let given =
            problem.uses(operand).then(|| Location::of(problem, operand, sets.clone(), target));
        if given.is_none() && !is_needed {
            return Ok(None);
        }
        if self.cut.cluster_len() == 1 && sets.len() > self.piece_bytes / VECTOR_BYTES {
            return Err(Misfit::Size);
        }
        if given.is_some() && !self.is_staged {
            return Ok(given);
        }
        let own = self.scratch.push(Format::Record, sets.len());
        match given.map(|given| (given.skip(sets.start), problem.need(operand).access)) {
            Some((given, Access::Read)) => {
                self.push(copy(Some(given), own.clone(), sets.len(), target))?
            }
            Some((given, _)) => copies_out.push(copy(Some(own.clone()), given, sets.len(), target)),
            None => {}
        }
        Ok(Some(own.skip(sets.start.wrapping_neg())))
    }

    /// Whether a dispatch can bind all tensors, and the scratch.
    fn binds_all_tensors(&self) -> bool {
        tensors::all(self.problem).len() < self.target.storage_buffers()
    }

    fn begin(
        &self,
        stage: Stage,
        tiling: Tiling,
        piece: usize,
        tensors: &[(Role, Operand)],
        records: &Records,
    ) -> Builder {
        let mut builder = self.operands.begin(stage, tiling, &self.cut.piece(piece), tensors);
        let reads_statistics = stage == Stage::Normalize || self.problem.is_backward();
        if let Some(statistics) = records.statistics.clone().filter(|_| reads_statistics) {
            self.operands.add_records(&mut builder, Role::Statistics, statistics);
        }
        if let Some(sums) = records.sums.clone().filter(|_| stage == Stage::Normalize) {
            self.operands.add_records(&mut builder, Role::Sums, sums);
        }
        builder
    }

    /// The records that a reduction over sets writes, and in which role.
    fn reduced_records(&self, records: &Records) -> Option<(Role, Location)> {
        let (role, location) = if self.problem.is_backward() {
            (Role::Sums, &records.sums)
        } else {
            (Role::Statistics, &records.statistics)
        };
        Some((role, location.clone().filter(|_| self.reduces_sets())?))
    }

    fn fused_tiling(&self, piece: usize) -> Option<(Stage, Tiling)> {
        let possible = self.reduces_sets()
            && tensors::results(self.problem).next().is_some()
            && self.binds_all_tensors();
        if !possible || self.target.strategy == Strategy::Split {
            return None;
        }
        let tiler = self.tiler(piece);
        match tiler.fused() {
            Some(tiling) if tiling.shape.columns => Some((Stage::FusedColumns, tiling)),
            Some(tiling) => Some((Stage::FusedRows, tiling)),
            None => Some((Stage::Cooperative, tiler.cooperative()?)),
        }
    }

    fn fuse(&mut self, piece: usize, stage: Stage, tiling: Tiling, records: &Records) -> Fits {
        let (tensors, sums_parameters) = (tensors::all(self.problem), tiling.partials.len() > 0);
        if self.problem.sums_parameters() && !sums_parameters {
            // First, because the fused kernel may overwrite the gradient that this reads.
            self.reduce(piece, None, true, records)?;
        }
        let mut builder = self.begin(stage, tiling, piece, &tensors, records);
        if let Some((role, location)) = self.reduced_records(records) {
            builder.list(role, location.skip(self.cut.piece(piece).sets().start), 1);
        }
        if stage == Stage::Cooperative {
            let len = tiling.frame.rows * (tiling.sizes.chunks + 1);
            let mailbox = self.scratch.push(Format::Record, len);
            self.push(copy(None, mailbox.clone(), len, self.target))?;
            builder.list(Role::Mailbox, mailbox, 1);
        }
        let merges = if sums_parameters {
            self.parameter_merges(piece, tiling.partials)
        } else {
            Vec::new()
        };
        self.push_reduction(builder, &tiling, merges)?;
        if leaves_edges(&tiling) {
            let edges = self.tiler(piece).edges(&tiling);
            self.push(
                self.begin(Stage::Normalize, edges, piece, &tensors, records).finish(self.target),
            )?;
        }
        Ok(())
    }

    fn split(&mut self, pieces: Range<usize>, sets: &Range<usize>, records: &Records) -> Fits {
        let totals = self.reduced_records(records).map(|(role, location)| {
            let over = (self.cut, self.problem.geometry.spanned_axes(), pieces.len() == 1);
            Totals::new(
                role,
                location.skip(sets.start),
                sets.len(),
                over,
                &mut self.scratch,
                self.target,
            )
        });
        let parameters = self.problem.sums_parameters();
        // In layer norm, sets lie along rows and parameters down columns.
        let apart = parameters && self.problem.geometry.scope == Scope::Row;
        for piece in pieces.clone() {
            if apart {
                self.reduce(piece, None, true, records)?;
            }
            if totals.is_some() || (parameters && !apart) {
                self.reduce(
                    piece,
                    totals.as_ref().map(|totals| (totals, sets.start)),
                    parameters && !apart,
                    records,
                )?;
            }
        }
        self.merge(totals.iter().filter_map(Totals::last_merge).collect())?;
        // Backwards, so that what was read last is still at hand.
        pieces.rev().try_for_each(|piece| self.normalize(piece, records))
    }

    /// Stages 1 and 2, for the totals of the sets from the given one on, for the parameters, or both.
    fn reduce(
        &mut self,
        index: usize,
        sets: Option<(&Totals, usize)>,
        parameters: bool,
        records: &Records,
    ) -> Fits {
        let (piece, tiling) = (self.cut.piece(index), self.tiler(index).reduction(parameters));
        let builder = self.begin(
            Stage::ComputeMeanVar,
            tiling,
            index,
            &tensors::reduced(self.problem),
            records,
        );
        let mut merges =
            if parameters { self.parameter_merges(index, tiling.partials) } else { Vec::new() };
        if let Some((totals, first_set)) = sets {
            let (rows, row_stride) = match piece.whole.scope {
                Scope::Row => (piece.size.samples * piece.size.outer, 1),
                Scope::Sample => (piece.size.samples, piece.whole.size.groups),
                Scope::Batch => (1, 0),
            };
            let share = Share {
                first: piece.sets().start - first_set,
                rows,
                per_row: piece.size.groups,
                row_stride,
            };
            merges.insert(0, totals.merge_of(self.cut, index, tiling.partials, share));
        }
        self.push_reduction(builder, &tiling, merges)
    }

    fn parameter_merges(&self, index: usize, partials: Partials) -> Vec<Merge> {
        let (layer, piece) = (&self.problem.layer, self.cut.piece(index));
        let merge = |totals: &Totals| {
            let param = if totals.role == Role::GradScale { &layer.scale } else { &layer.bias };
            let row_stride = self.problem.sample_stride(param);
            let first = piece.origin.samples * row_stride + piece.first_channel();
            let rows = if row_stride == 0 { 1 } else { piece.size.samples };
            totals.merge_of(
                self.cut,
                index,
                partials,
                Share { first, rows, per_row: piece.size.channels(), row_stride },
            )
        };
        self.gradients.iter().map(merge).collect()
    }

    /// Adds a dispatch that writes partials, and the merges that those need.
    fn push_reduction(
        &mut self,
        mut builder: Builder,
        tiling: &Tiling,
        mut merges: Vec<Merge>,
    ) -> Fits {
        let before = self.scratch.used;
        let writes_quads = tiling.shape.columns || tiling.flags.has(Flag::ColumnSums);
        merges.retain_mut(|merge| {
            let is_record = merge.arrays[0].results.format == Format::Record;
            let elements = if writes_quads && !is_record { tiling.shape.quad_lanes() } else { 1 };
            let is_bound = !self.is_staged || merge.arrays[0].results.array == Array::Scratch;
            let is_needed = !(is_bound && merge.is_idle(elements));
            let array = &mut merge.arrays[0];
            if is_needed {
                array.partials = self.scratch.push(array.results.format, tiling.partials.len());
            }
            builder.list(array.role, array.partials.clone(), elements);
            is_needed
        });
        if self.scratch.used - before > self.piece_bytes {
            return Err(Misfit::Size);
        }
        self.push(builder.finish(self.target))?;
        self.merge(merges)?;
        self.scratch.used = before;
        Ok(())
    }

    fn merge(&mut self, mut merges: Vec<Merge>) -> Fits {
        Merge::pair_up(&mut merges);
        for merge in merges {
            for step in merge.steps(&mut self.scratch, self.target) {
                self.push(step)?;
            }
        }
        Ok(())
    }

    /// Stage 3.
    fn normalize(&mut self, piece: usize, records: &Records) -> Fits {
        let (tiler, target) = (self.tiler(piece), self.target);
        if tensors::results(self.problem).next().is_none() {
            return Ok(());
        }
        let tiling = tiler.normalize();
        if self.binds_all_tensors() {
            return self.push(
                self.begin(Stage::Normalize, tiling, piece, &tensors::all(self.problem), records)
                    .finish(target),
            );
        }
        // Too few bindings: each result starts as a copy of the gradient and is updated in place.
        for (role, result) in tensors::results(self.problem) {
            let elements = tiler.piece.elements();
            let frame = Frame { first: elements.start, ..Frame::flat(elements.len()) };
            let mut builder = Builder::new(
                Stage::Copy,
                Tiling::flat(frame, tiler.aligned_lanes(frame.length, 8), target),
            );
            self.operands.add_tensor(&mut builder, &tiler.piece, Role::Source, Operand::GradOutput);
            self.operands.add_tensor(&mut builder, &tiler.piece, Role::Destination, result);
            self.push(builder.finish(target))?;

            let mut tensors = tensors::reduced(self.problem);
            tensors.retain(|&(role, _)| role != Role::GradOutput);
            tensors.extend([(Role::GradOutput, result), (role, result)]);
            self.push(
                self.begin(Stage::Normalize, tiling, piece, &tensors, records).finish(target),
            )?;
        }
        Ok(())
    }
}

/// Whether a fused kernel leaves the vectors that two runs share to a later dispatch.
fn leaves_edges(tiling: &Tiling) -> bool {
    tiling.shape.ragged && !tiling.flags.has(Flag::StoresEdges)
}
