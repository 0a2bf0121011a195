//! Orders the stages of a pass over the pieces of a tensor.

use std::ops::Range;

use super::kernel::{Flag, Format, Role, Stage};
use super::memory::{Array, Location, Scratch, VECTOR_BYTES};
use super::operands::{Evaluates, copy, update_running};
use super::staging::{MOST_STAGED_BYTES, Staging};
use super::step::{Builder, Step};
use super::tiling::{Tiler, Tiling};
use super::totals::{Merge, Totals};
use super::{Strategy, Target, uniform};
use crate::geometry::{Cut, Part};
use crate::problem::Problem;
use crate::{Access, Operand};

/// Something is past one binding, so the pieces must be smaller.
pub(super) struct TooLarge;

type Fits<T = ()> = Result<T, TooLarge>;

pub(super) struct Schedule<'a> {
    problem: &'a Problem,
    target: &'a Target,
    cut: &'a Cut<'a>,
    /// The most scratch that a piece may take for itself.
    piece_bytes: usize,
    scratch: Scratch,
    steps: Vec<Step>,
}

/// What a cluster's dispatches share. Each array of records is indexed by a set's number.
struct Shared<'a> {
    statistics: Option<Location>,
    sums: Option<Location>,
    /// The gradients of the scale and the bias, and that of the broadcast addend.
    affine: &'a [Totals<'a>],
    addend: &'a [Totals<'a>],
}

impl<'a> Schedule<'a> {
    /// The steps, and the bytes of scratch that they need.
    pub fn run(
        problem: &'a Problem,
        target: &'a Target,
        cut: &'a Cut<'a>,
        piece_bytes: usize,
    ) -> Fits<(Vec<Step>, usize)> {
        let mut schedule = Self {
            problem,
            target,
            cut,
            piece_bytes,
            scratch: Scratch::default(),
            steps: Vec::new(),
        };
        // The kernels sum the addend's gradient as they do the bias's.
        let roles = [
            (Operand::GradScale, Role::GradScale),
            (Operand::GradBias, Role::GradBias),
            (Operand::GradBroadcastAddend, Role::GradBias),
        ];
        let wanted = roles
            .into_iter()
            .filter_map(|(operand, role)| Some((problem.needs.get(operand)?, role)));
        let gradients: Vec<_> = wanted
            .map(|(desc, role)| Totals::of_gradient(desc, role, cut, &mut schedule.scratch, target))
            .collect();
        let (affine, addend) = gradients
            .split_at(gradients.len() - usize::from(problem.uses(Operand::GradBroadcastAddend)));

        for pieces in cut.clusters() {
            let before = schedule.scratch.used;
            schedule.cluster(pieces, affine, addend)?;
            schedule.scratch.used = before;
        }
        schedule.merge(gradients.iter().filter_map(Totals::last_merge).collect())?;
        Ok((schedule.steps, schedule.scratch.most))
    }

    fn push(&mut self, mut builder: Builder) -> Fits {
        let (before, most) = (self.scratch.used, self.target.binding_bytes());
        let is_long = builder.arrays().any(|array| array.bytes().is_some_and(|bytes| bytes > most));
        let staging = Staging::new(&mut builder, &mut self.scratch, self.target);
        let step = builder.finish(self.target);
        self.scratch.used = before;
        if is_long
            || self.scratch.most > most
            || staging.tensor_bytes > MOST_STAGED_BYTES
            || size_of_val(&step.uniform[..]) > uniform::MOST_BYTES
        {
            return Err(TooLarge);
        }
        self.steps.extend(staging.before.into_iter().chain([step]).chain(staging.after));
        Ok(())
    }

    fn tiler(&self, piece: usize) -> Tiler<'a> {
        Tiler { problem: self.problem, target: self.target, piece: self.cut.piece(piece) }
    }

    /// Whether the results depend on a reduction over each set.
    fn reduces_sets(&self) -> bool {
        self.problem.computes_moments() || self.problem.computes_sums()
    }

    fn has_results(&self) -> bool {
        self.problem.tensors().any(|desc| desc.access == Access::Write)
    }

    /// Does all the work on pieces that hold whole sets between them.
    fn cluster(&mut self, pieces: Range<usize>, affine: &[Totals], addend: &[Totals]) -> Fits {
        let (problem, sets, first) =
            (self.problem, self.cut.sets(pieces.clone()), self.tiler(pieces.start));
        // The addend's gradient needs the sets' sums, and the gradient that a fused kernel may overwrite.
        let may_fuse =
            pieces.len() == 1 && addend.is_empty() && self.reduces_sets() && self.has_results();
        let fused = (may_fuse && self.target.strategy != Strategy::Split)
            .then(|| first.one_dispatch())
            .flatten();
        // A fused kernel keeps its sets to itself, unless a later dispatch needs them.
        let stores_sets =
            fused.is_none_or(|(_, tiling)| leaves_edges(&tiling)) && self.reduces_sets();
        let backward = problem.is_backward();
        let needs_statistics = problem.running().is_some() || (stores_sets && !backward);
        let shared = Shared {
            statistics: self.place_records(Operand::Statistics, needs_statistics, &sets)?,
            sums: self.place_records(Operand::GradientSums, stores_sets && backward, &sets)?,
            affine,
            addend,
        };
        match fused {
            Some((stage, tiling)) => self.fuse(pieces.start, &first, stage, tiling, &shared)?,
            None => self.split(pieces, &sets, &shared)?,
        }
        let update =
            shared.statistics.and_then(|own| update_running(problem, self.target, &sets, &own));
        update.map_or(Ok(()), |builder| self.push(builder))
    }

    /// Finds a place for the sets' records, if the caller gives them or the pass needs them.
    fn place_records(
        &mut self,
        operand: Operand,
        is_needed: bool,
        sets: &Range<usize>,
    ) -> Fits<Option<Location>> {
        let given = self
            .problem
            .needs
            .get(operand)
            .map(|desc| Location::of(desc, sets.clone(), self.target));
        if given.is_none() && !is_needed {
            return Ok(None);
        }
        if self.cut.cluster_len() == 1 && sets.len() > self.piece_bytes / VECTOR_BYTES {
            return Err(TooLarge);
        }
        Ok(given.or_else(|| {
            Some(self.scratch.push(Format::Record, sets.len()).skip(sets.start.wrapping_neg()))
        }))
    }

    /// Starts a dispatch with the records that it reads.
    fn begin(
        &self,
        tiler: &Tiler,
        stage: Stage,
        tiling: Tiling,
        evaluates: Evaluates,
        shared: &Shared,
    ) -> Builder {
        let mut builder = tiler.begin(stage, tiling, evaluates);
        let reads_sums = stage == Stage::Normalize || evaluates == Evaluates::GradInput;
        let records = [
            (
                Role::Statistics,
                &shared.statistics,
                stage == Stage::Normalize || self.problem.is_backward(),
            ),
            (Role::Sums, &shared.sums, reads_sums),
        ];
        for (role, location, is_read) in records {
            if let Some(location) = location.as_ref().filter(|_| is_read) {
                tiler.add_array(&mut builder, role, location, &tiler.problem.sets);
            }
        }
        builder
    }

    /// The records that a reduction over sets writes, and in which role.
    fn reduced_records<'b>(&self, shared: &'b Shared) -> Option<(Role, &'b Location)> {
        let (role, location) = if self.problem.is_backward() {
            (Role::Sums, &shared.sums)
        } else {
            (Role::Statistics, &shared.statistics)
        };
        Some((role, location.as_ref().filter(|_| self.reduces_sets())?))
    }

    fn fuse(
        &mut self,
        index: usize,
        tiler: &Tiler,
        stage: Stage,
        tiling: Tiling,
        shared: &Shared,
    ) -> Fits {
        let joint = if tiling.partials.len() > 0 { shared.affine } else { &[] };
        if joint.is_empty() {
            // First, because the fused kernel may overwrite the gradient that this reads.
            self.sum_apart(index, shared.affine, Evaluates::Terms, shared)?;
        }
        let mut builder = self.begin(tiler, stage, tiling, Evaluates::Results, shared);
        if let Some((role, location)) = self.reduced_records(shared) {
            builder.list(role, location.skip(tiler.piece.sets().start), 1);
        }
        if stage == Stage::Cooperative {
            let len = tiling.frame.rows * (tiling.sizes.chunks + 1);
            let mailbox = self.scratch.push(Format::Record, len);
            self.push(copy(None, mailbox.clone(), len, self.target))?;
            builder.list(Role::Mailbox, mailbox, 1);
        }
        let merges =
            joint.iter().map(|totals| totals.merge_of(index, tiling.partials, None)).collect();
        self.push_reduction(builder, &tiling, merges)?;
        if leaves_edges(&tiling) {
            self.push(self.begin(
                tiler,
                Stage::Normalize,
                tiler.edges(&tiling),
                Evaluates::Results,
                shared,
            ))?;
        }
        Ok(())
    }

    fn split(&mut self, pieces: Range<usize>, sets: &Range<usize>, shared: &Shared) -> Fits {
        let totals = self.reduced_records(shared).map(|(role, location)| {
            Totals::of_sets(
                role,
                location,
                (self.problem, sets),
                self.cut,
                &mut self.scratch,
                self.target,
            )
        });
        for index in pieces.clone() {
            let tiler = self.tiler(index);
            let (joint, apart) = if tiler.sums_channels() {
                (shared.affine, &[][..])
            } else {
                (&[][..], shared.affine)
            };
            self.sum_apart(index, apart, Evaluates::Terms, shared)?;
            if totals.is_some() || !joint.is_empty() {
                let tiling = tiler.reduction(!joint.is_empty());
                let merges = totals
                    .iter()
                    .chain(joint)
                    .map(|own| own.merge_of(index, tiling.partials, None));
                let builder =
                    self.begin(&tiler, Stage::ComputeMeanVar, tiling, Evaluates::Terms, shared);
                self.push_reduction(builder, &tiling, merges.collect())?;
            }
        }
        self.merge(totals.iter().filter_map(Totals::last_merge).collect())?;
        pieces.clone().try_for_each(|index| {
            self.sum_apart(index, shared.addend, Evaluates::GradInput, shared)
        })?;
        // Backwards, so that what was read last is still at hand.
        for index in pieces.rev().take(if self.has_results() { usize::MAX } else { 0 }) {
            let tiler = self.tiler(index);
            self.push(self.begin(
                &tiler,
                Stage::Normalize,
                tiler.normalize(),
                Evaluates::Results,
                shared,
            ))?;
        }
        Ok(())
    }

    /// Sums a piece's share of gradients that broadcast in any way. The piece is seen with its dims
    /// rearranged, so that each element of a gradient is a column, or a row.
    fn sum_apart(
        &mut self,
        index: usize,
        gradients: &[Totals],
        evaluates: Evaluates,
        shared: &Shared,
    ) -> Fits {
        for alike in gradients.chunk_by(|a, b| a.spanned == b.spanned) {
            let piece = self.cut.piece(index);
            let dims = (0..piece.whole.rank).filter(|&dim| piece.dims[dim] > 1);
            let (summed, kept): (Vec<_>, Vec<_>) = dims.partition(|&dim| alike[0].spanned[dim]);
            let (outer, inner) =
                kept.split_at(kept.partition_point(|dim| Some(dim) < summed.last()));
            let parts = if inner.is_empty() {
                [(outer, Part::Groups), (&summed, Part::Inner), (inner, Part::Inner)]
            } else {
                [(outer, Part::Samples), (&summed, Part::Outer), (inner, Part::Groups)]
            };
            let order: Vec<_> = parts
                .iter()
                .flat_map(|&(dims, part)| dims.iter().map(move |&dim| (dim, part)))
                .collect();
            let problem = &self.problem.rearranged(&piece, &order);

            let tiler = Tiler { problem, target: self.target, piece: problem.geometry.whole() };
            let tiling = tiler.gradient_reduction();
            let mut builder = self.begin(&tiler, Stage::ComputeMeanVar, tiling, evaluates, shared);
            builder.flag(Flag::SumsParameters, true);
            builder.flag(Flag::SumsGradInput, evaluates == Evaluates::GradInput);
            let rows = Some(problem.geometry.size.samples);
            self.push_reduction(
                builder,
                &tiling,
                alike.iter().map(|own| own.merge_of(index, tiling.partials, rows)).collect(),
            )?;
        }
        Ok(())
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
            // A merge takes less than to stage the results, and no binding here.
            let has_binding = merge.arrays[0].results.array == Array::Scratch
                || builder.binding_count() + 1 < self.target.storage_buffers();
            let is_needed = !(has_binding && merge.is_idle(elements));
            let array = &mut merge.arrays[0];
            if is_needed {
                array.partials = self.scratch.push(array.results.format, tiling.partials.len());
            }
            builder.list(array.role, array.partials.clone(), elements);
            is_needed
        });
        if self.scratch.used - before > self.piece_bytes {
            return Err(TooLarge);
        }
        self.push(builder)?;
        self.merge(merges)?;
        self.scratch.used = before;
        Ok(())
    }

    fn merge(&mut self, mut merges: Vec<Merge>) -> Fits {
        Merge::pair_up(&mut merges);
        for merge in merges {
            merge
                .builders(&mut self.scratch, self.target)
                .into_iter()
                .try_for_each(|builder| self.push(builder))?;
        }
        Ok(())
    }
}

/// Whether a fused kernel leaves the vectors that two runs share to a later dispatch.
fn leaves_edges(tiling: &Tiling) -> bool {
    tiling.shape.ragged && !tiling.flags.has(Flag::StoresEdges)
}
