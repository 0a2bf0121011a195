//! Tilings for the kernels that keep their input in registers.

use super::holding::{Holding, Load};
use super::{Partials, Tiler, Tiling, Vectors, lcm};
use crate::Operand;
use crate::geometry::{Part, Scope};
use crate::plan::kernel::{Flag, Shape, Stage};
use crate::plan::memory::VECTOR_BYTES;
use crate::plan::uniform::Sizes;
use crate::plan::{Strategy, limits};
use crate::view::View;

impl Tiler<'_> {
    /// The length of a set, if the piece's sets are contiguous.
    fn contiguous_set(&self) -> Option<usize> {
        let length = self.piece.size.group * self.piece.size.inner;
        (self.piece.sets().len() * length == self.piece.size.len() && !self.has_columns())
            .then_some(length)
    }

    /// The kernel that does all three stages, if there is one for the piece and the strategy.
    pub fn one_dispatch(&self) -> Option<(Stage, Tiling)> {
        if self.problem.image_width.is_some() {
            return None;
        }
        match self.fused() {
            Some(tiling) if tiling.shape.columns => Some((Stage::FusedColumns, tiling)),
            Some(tiling) => Some((Stage::FusedRows, tiling)),
            None => Some((Stage::Cooperative, self.cooperative()?)),
        }
    }

    /// All three stages in one dispatch, if the piece's sets fit on chip and the strategy wants that.
    /// The tiling has partials if it also sums the parameter gradients.
    fn fused(&self) -> Option<Tiling> {
        let tiling = match self.contiguous_set() {
            Some(length) => self.fused_rows(length)?,
            None => self.fused_columns()?,
        };
        // Teams sum columns over several runs only as far as the device stays busy.
        let turns = if tiling.flags.has(Flag::ColumnSums) { tiling.sizes.rounds } else { 1 };
        let (tuning, workgroups) = (&self.target.tuning, tiling.sizes.workgroups * turns);
        let is_small =
            self.piece.size.len() * self.element_size() <= tuning.small_share * workgroups;
        (workgroups >= tuning.fused_grid || is_small || self.is_forced()).then_some(tiling)
    }

    fn fused_rows(&self, length: usize) -> Option<Tiling> {
        let size = self.piece.size;
        if !self.problem.sums_parameters() {
            self.held_rows(length, false)
        } else if self.piece.whole.scope == Scope::Row {
            let is_by_column = |view: &View| {
                let mut dims = self
                    .piece
                    .whole
                    .parts
                    .into_iter()
                    .zip(view.strides)
                    .take(self.piece.whole.rank);
                dims.all(|(part, stride)| (part == Part::Group) == (stride != 0))
            };
            let mut wanted = [Operand::GradScale, Operand::GradBias]
                .into_iter()
                .filter_map(|own| self.problem.view(own));
            let sums_columns = wanted.all(is_by_column) && length <= self.target.tuning.summed_row;
            sums_columns
                .then(|| self.held_rows(length, true))
                .flatten()
                .or_else(|| self.held_rows(length, false))
        } else if !self.sums_channels() {
            self.held_rows(length, false)
        } else if size.group == 1 {
            let partials = Partials { lines: size.samples * size.outer, width: size.groups };
            Some(Tiling { partials, ..self.held_rows(length, false)? })
        } else {
            // In group norm, a second reduction for the parameters would read as much as splitting does.
            None
        }
    }

    fn held_rows(&self, length: usize, column_sums: bool) -> Option<Tiling> {
        let (frame, tuning) = (self.runs_of(length), &self.target.tuning);
        let parameters_vary = self.parameters_vary(length);
        let vectors = self.vectors(length, 8, parameters_vary);
        let Vectors { lanes, ragged, lead, .. } = vectors;
        if column_sums && ragged {
            return None;
        }
        let load = Load {
            lanes,
            ragged,
            extra_registers: if column_sums { 2 } else { 0 },
            parameters_vary,
        };
        let wanted = vectors.team(length, self.preferred_slots(load, tuning.slots), self);
        // With few runs, the time is one team's, and a larger team is done sooner.
        let for_few = vectors.team(length, 2, self).min(self.target.workgroup());
        let is_few = frame.rows * for_few <= tuning.full_grid / 8;
        let holding =
            self.holding(vectors.most, load, if is_few { wanted.max(for_few) } else { wanted }, 1)?;
        let Holding { team, slots } = holding;
        if team < vectors.least_team(length) {
            return None;
        }
        let (workgroup, full_slots) =
            (team.max(self.target.workgroup()), holding.full_slots(vectors.fewest));
        let shape = Shape { columns: false, lanes, ragged, workgroup, team, slots, full_slots };

        // Taking long runs in turn can leave too few workgroups. A tiny second dispatch then costs less.
        let period = lcm(length, lanes) / length;
        let starves = frame.rows * team < 4 * tuning.fused_grid * workgroup * period
            && period * length * self.element_size() > tuning.small_share;
        let stores_edges = ragged && lead == 0 && (!starves || self.is_forced());
        let rounds = if column_sums {
            (2 * frame.rows * team)
                .div_ceil(tuning.full_grid)
                .clamp(4, limits::SUMMED_RUNS)
                .min(frame.rows)
        } else if stores_edges {
            period
        } else {
            1
        };
        let teams = frame.rows.div_ceil(rounds);
        let flags = self
            .holding_flags(shape)
            .with(Flag::SeveralRuns, column_sums || stores_edges)
            .with(Flag::StoresEdges, stores_edges)
            .with(Flag::ColumnSums, column_sums);
        let partials = Partials { lines: if column_sums { teams } else { 0 }, width: length };
        let sizes = Sizes { lead, teams, rounds, ..Sizes::default() };
        Some(Tiling { flags, partials, ..Tiling::of_teams(frame, shape, sizes) })
    }

    fn fused_columns(&self) -> Option<Tiling> {
        let (size, frame) = (self.piece.size, self.columns());
        let spans_samples = self.piece.whole.scope == Scope::Batch && size.samples > 1;
        // Each lane has sums of its own, so narrower vectors leave less to total over the team.
        let lanes = self.aligned_lanes(frame.length, 4);
        let has_half_words = lanes * self.least_element_size() < 4;
        let is_slow =
            has_half_words && frame.rows > self.target.tuning.short_column && !self.is_forced();
        if !self.has_columns()
            || size.inner > 1
            || size.group > limits::MERGED_CHANNELS
            || spans_samples
            || is_slow
        {
            return None;
        }
        let (width, whole_groups) = (frame.length / lanes, lcm(size.group, lanes) / lanes);
        let (tile, holding) = self.column_tile(lanes, whole_groups)?;

        let (Holding { team, slots }, has_groups) = (holding, size.group > 1);
        // Merging groups takes workgroup memory for each channel.
        let least = self.target.workgroup().min(if has_groups { 64 * team } else { usize::MAX });
        let (workgroup, full_slots) = ((team * tile).max(least), holding.full_slots(frame.rows));
        let shape =
            Shape { columns: true, lanes, ragged: false, workgroup, team, slots, full_slots };
        if has_groups && !self.target.has_workgroup_memory(workgroup + shape.spacing() * lanes) {
            return None;
        }

        let owns_words = has_half_words
            && self.least_element_size() == 2
            && (team, size.group, self.lead(2)) == (1, 1, Some(0))
            && width <= self.target.tuning.columns_in_turn;
        let (columns, rounds) = (frame.samples * width, if owns_words { 2 * width } else { 1 });
        let (teams, tile) =
            (columns.div_ceil(rounds), shape.spacing() / whole_groups * whole_groups);
        let sizes = Sizes { group: size.group, teams, rounds, tile, columns, ..Sizes::default() };
        let flags = self
            .holding_flags(shape)
            .with(Flag::Groups, has_groups)
            .with(Flag::OwnsWords, owns_words);
        let lines =
            if self.problem.sums_parameters() && self.sums_channels() { size.samples } else { 0 };
        let partials = Partials { lines, width: frame.length };
        Some(Tiling { flags, partials, ..Tiling::of_teams(frame, shape, sizes) })
    }

    /// The columns that a workgroup takes: at least `least`, and as near a cache line wide as the
    /// registers allow.
    fn column_tile(&self, lanes: usize, least: usize) -> Option<(usize, Holding)> {
        let (frame, tuning) = (self.columns(), &self.target.tuning);
        let load = Load {
            lanes,
            ragged: false,
            extra_registers: 0,
            parameters_vary: self.parameters_vary_by_row(),
        };
        let slots = self.preferred_slots(load, 2 * tuning.slots);
        let wanted = frame.rows.div_ceil(slots).next_power_of_two();
        let tile_of = |bytes: usize| {
            let vectors = (bytes / (lanes * self.element_size())).min(frame.length / lanes);
            vectors.max(least).next_power_of_two()
        };
        // A lone vector is half of the least that memory delivers.
        let narrowest = tile_of(if self.is_forced() { VECTOR_BYTES } else { 2 * VECTOR_BYTES });
        let widest = tile_of(tuning.line).min(tuning.side_by_side).max(narrowest);
        let tiles = std::iter::successors(Some(widest), |tile| {
            Some(tile / 2).filter(|&tile| tile >= narrowest)
        });
        let fitting =
            tiles.filter_map(|tile| Some((tile, self.holding(frame.rows, load, wanted, tile)?)));
        fitting.min_by_key(|(_, holding)| holding.slots.max(slots))
    }

    /// One dispatch in which several workgroups hold each set, if the strategy asks for it.
    fn cooperative(&self) -> Option<Tiling> {
        let tuning = &self.target.tuning;
        let wanted = self.target.strategy == Strategy::Cooperative && self.target.cooperates;
        let length = self.contiguous_set().filter(|_| wanted && !self.problem.is_backward())?;
        let (frame, team) = (self.runs_of(length), self.target.workgroup());
        let Vectors { lanes, ragged, lead, most, .. } =
            self.vectors(length, 8, self.parameters_vary(length));
        // Each invocation collects one chunk.
        let most_chunks = tuning.cooperating_workgroups.min(team);
        let mut choices = [tuning.cooperative_slots, 2 * tuning.cooperative_slots].into_iter();
        let slots = choices.find(|slots| (1..=slots * team * most_chunks).contains(&most))?;
        let chunks = most.div_ceil(slots * team);
        let shape = Shape { lanes, ragged, team, slots, ..Shape::single(team) };
        let (teams, patience) = (frame.rows * chunks, tuning.patience);
        let sizes = Sizes { lead, teams, chunks, patience, ..Sizes::default() };
        Some(Tiling { flags: self.holding_flags(shape), ..Tiling::of_teams(frame, shape, sizes) })
    }
}
