//! Tilings for the stages of the split strategy, which stream through any amount of data.

use super::{Partials, Tiler, Tiling, lcm, slot_class, varies_along};
use crate::geometry::{Part, Scope};
use crate::plan::addressing::Frame;
use crate::plan::kernel::{Flag, Flags, Shape};
use crate::plan::uniform::Sizes;
use crate::plan::{Target, limits};

impl Tiler<'_> {
    /// Batches for each invocation: as many as leave the device busy, up to `most`.
    pub(super) fn rounds(&self, batch_elements: usize, most: usize) -> usize {
        self.piece
            .size
            .len()
            .div_ceil(batch_elements.max(1) * self.target.tuning.full_grid)
            .min(most)
    }

    /// Vectors in a batch. An addend and the backward pass each take as many registers again.
    fn batch_slots(&self, forward_elements: usize, lanes: usize) -> usize {
        let most = forward_elements.min(self.target.tuning.streamed_elements);
        let elements = most
            >> (usize::from(self.problem.is_backward()) + usize::from(self.problem.layer.addend));
        let is_intricate = self.problem.padding.is_some() || self.divisions() > 0;
        (elements / lanes).clamp(1, if is_intricate { 4 } else { 16 })
    }

    /// Stage 1. With `by_channel`, no partial mixes channels, as parameter gradients need.
    pub fn reduction(&self, by_channel: bool) -> Tiling {
        if self.problem.image_width.is_some() {
            self.pixel_reduction()
        } else if self.has_columns() {
            self.column_reduction()
        } else {
            self.row_reduction(
                self.piece.size.inner * if by_channel { 1 } else { self.piece.size.group },
            )
        }
    }

    /// Stage 1 of a rearranged piece, whose columns or rows are the elements of a gradient.
    pub fn gradient_reduction(&self) -> Tiling {
        match self.piece.size.inner {
            1 => self.column_reduction(),
            length => self.row_reduction(length),
        }
    }

    fn row_reduction(&self, length: usize) -> Tiling {
        let (size, workgroup) = (self.piece.size, self.target.workgroup());
        let reads_parameters =
            self.problem.is_backward() || self.problem.layer.broadcast_addend.is_some();
        let looks_up = self.problem.sets.varies_within(self.piece.whole, length)
            || (reads_parameters && self.parameters_vary(length));
        let vectors = self.vectors(length, 8, looks_up);
        let slots = self.batch_slots(32, vectors.lanes).min(8);
        // In a run of several lines, the first batch may be all padding where a later one is not.
        let is_broken = self.problem.padding.is_some() && length > size.inner;
        let most =
            self.rounds(slots * vectors.lanes, if is_broken { 1 } else { limits::SUMMED_BATCHES });
        let team = vectors.team(length, slots * most, self);
        let team = team.min(self.target.tuning.streaming_team.clamp(2, workgroup));
        let slots = slot_class(vectors.most.div_ceil(team).min(slots)).unwrap_or(slots);
        let batches = vectors.most.div_ceil(team * slots);
        let chunks = batches.div_ceil(most);

        let frame = self.runs_of(length);
        let (lanes, ragged, lead) = (vectors.lanes, vectors.ragged, vectors.lead);
        let shape = Shape { lanes, ragged, team, slots, ..Shape::single(workgroup) };
        let (teams, rounds) = (frame.rows * chunks, batches.div_ceil(chunks));
        let sizes = Sizes { lead, teams, chunks, rounds, ..Sizes::default() };
        let partials =
            Partials { lines: size.samples * size.outer, width: size.width() / length * chunks };
        Tiling { partials, ..Tiling::of_teams(frame, shape, sizes) }
    }

    fn column_reduction(&self) -> Tiling {
        let (frame, workgroup) = (self.columns(), self.target.workgroup());
        // Each lane has sums of its own, so narrower vectors leave less to total over the team.
        let lanes = self.aligned_lanes(frame.length, 4);
        let (width, line) =
            (frame.length / lanes, self.target.tuning.line / (lanes * self.element_size()));
        // Each row may have coefficients of its own to look up.
        let looks_up = varies_along(&self.problem.sets, self.piece.whole, Part::Outer)
            || (self.problem.is_backward() && self.parameters_vary_by_row());
        let slots = self.batch_slots(64, lanes).min(if looks_up { 8 } else { 16 });
        let slots = slot_class(frame.rows.min(slots)).unwrap_or(slots);
        let most = self.rounds(slots * lanes, limits::SUMMED_BATCHES);
        let side_by_side = line.min(self.target.tuning.side_by_side);
        let largest_team = self.target.tuning.streaming_team.min(workgroup) / side_by_side;
        // Where rows are narrow, teams side by side go on into the next rows.
        let interleave = side_by_side.div_ceil(width).min(frame.rows.div_ceil(slots));
        let rows = frame.rows.div_ceil(interleave);
        let team = rows.div_ceil(slots * most).next_power_of_two().min(largest_team.max(1));
        let batches = rows.div_ceil(team * slots);
        let bands = batches.div_ceil(most);

        let shape = Shape { columns: true, lanes, team, slots, ..Shape::single(workgroup) };
        let (chunks, rounds) = (bands * interleave, batches.div_ceil(bands));
        let partials = Partials { lines: frame.samples * chunks, width: frame.length };
        let sizes =
            Sizes { teams: partials.lines * width, chunks, rounds, interleave, ..Sizes::default() };
        Tiling { partials, ..Tiling::of_teams(frame, shape, sizes) }
    }

    /// Stage 3.
    pub fn normalize(&self) -> Tiling {
        if self.problem.image_width.is_some() {
            return self.pixel_normalize();
        }
        let (size, tuning) = (self.piece.size, &self.target.tuning);
        let is_periodic = self.has_columns();
        let (length, has_lane_sets) = match self.piece.whole.scope {
            Scope::Row => (size.width(), false),
            _ if is_periodic || size.inner < 3 => (size.sample_len(), true),
            _ => (size.inner, false),
        };
        // With a set in each lane, wider vectors would need more registers for coefficients than for data.
        let parameters_vary =
            if is_periodic { self.parameters_vary_by_row() } else { self.parameters_vary(length) };
        let vectors = self.vectors(length, if has_lane_sets { 4 } else { 8 }, parameters_vary);
        let (lanes, ragged, lead) = (vectors.lanes, vectors.ragged, vectors.lead);
        let vector_bytes = lanes * self.element_size();
        let is_light = !self.problem.is_backward()
            && !self.problem.layer.addend
            && self.extra_instructions(lanes, parameters_vary) < 32
            && (is_periodic || !has_lane_sets);
        let slots = tuning.normalize_slots * if vector_bytes < 16 && is_light { 2 } else { 1 };

        // After a period, each lane is back in its channel.
        let period = if is_periodic { lcm(size.width(), lanes) / lanes } else { 1 };
        let wanted = vectors.team(length, 2 * slots - 1, self).min(tuning.side_by_side);
        let whole_lines = lcm(period, wanted.min(tuning.line / vector_bytes));
        let period = if whole_lines * 4 * slots <= vectors.most { whole_lines } else { period };
        let interleave = wanted.min(vectors.most).next_multiple_of(period);
        let slots = 1 << (vectors.most / interleave).clamp(1, slots).ilog2();

        // There is also more to look up before the first element, so an invocation takes more of them.
        let share = if is_periodic { 1 } else { 2 };
        let most = self.rounds(slots * lanes * share / 2, tuning.rounds / share);
        let batches = vectors.most.div_ceil(slots * interleave);
        let rounds = batches.div_ceil((batches / most).max(1));
        let chunks = batches.div_ceil(rounds);

        let (frame, workgroup) = (self.runs_of(length), self.target.workgroup());
        let shape = Shape { lanes, ragged, slots, ..Shape::single(workgroup) };
        let teams = frame.rows * chunks;
        let workgroups = (teams * interleave).div_ceil(workgroup);
        let sizes =
            Sizes { workgroups, lead, teams, chunks, rounds, interleave, ..Sizes::default() };
        Tiling::new(frame, shape, sizes)
    }

    /// The vectors that two runs of a fused tiling share.
    pub fn edges(&self, fused: &Tiling) -> Tiling {
        let (workgroup, teams) = (self.target.workgroup(), fused.frame.rows);
        let shape = Shape { lanes: fused.shape.lanes, ragged: true, ..Shape::single(workgroup) };
        let (workgroups, lead) = (teams.div_ceil(workgroup), fused.sizes.lead);
        let sizes = Sizes { workgroups, lead, teams, chunks: 1, interleave: 1, ..Sizes::default() };
        let flags = Flags::default().with(Flag::EdgesOnly, true);
        Tiling { flags, ..Tiling::new(fused.frame, shape, sizes) }
    }
}

/// Stage 2, for `results` of `count` partials each. If one team cannot take that many, the frame has
/// a sample for each chunk of them. With `side_by_side`, neighbouring results have neighbouring
/// partials.
pub(in crate::plan) fn merge(
    results: usize,
    count: usize,
    side_by_side: bool,
    target: &Target,
) -> Tiling {
    let workgroup = target.workgroup();
    // For a few results, even dear barriers cost less than another dispatch.
    let is_few = results <= 4 && count > target.tuning.streaming_team * limits::MERGED_PARTIALS;
    let largest = if is_few { workgroup } else { target.tuning.streaming_team };
    let columns = side_by_side && results >= workgroup;
    let largest = (largest.min(workgroup) / if columns { 8 } else { 1 }).max(1);
    // Few sizes, so that new lengths rarely need a new kernel.
    let slots = if count > 2 { 8 } else { 2 };
    let team =
        [1, 8, 64].into_iter().find(|team| team * slots >= count).unwrap_or(largest).min(largest);
    let chunks = count.div_ceil(team * limits::MERGED_PARTIALS);
    let frame = Frame { first: 0, samples: chunks, rows: results, length: count };
    let shape = Shape { columns, team, slots, ..Shape::single(workgroup) };
    let rounds = count.div_ceil(chunks * team * slots);
    Tiling::of_teams(frame, shape, Sizes { teams: chunks * results, rounds, ..Sizes::default() })
}
