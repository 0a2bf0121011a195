//! Shares a piece among invocations. Every tuning choice of the GPU back end is in this file.

use super::step::Place;
use super::{Step, Table};
use crate::geometry::Scope;
use crate::gpu::job::{self, port};
use crate::gpu::shader::{ChannelChanges, HELD_CLASSES, Stage};
use crate::{Operand, Strategy};

/// Lavapipe and llvmpipe silently stop an invocation after 65535 loop iterations. The cap cannot be
/// queried, so every plan stays under this.
pub(super) const ITERATION_BUDGET: usize = 48_000;
/// Workgroups that keep a large GPU busy. Beyond this, invocations get more to do.
const FULL_GRID: usize = 512;
/// With fewer workgroups than this, `Auto` fuses only if each has little to do.
const FUSED_GRID: usize = 128;
/// Units that one workgroup gets through faster than a second and third dispatch would start.
const SMALL_SHARE: usize = 2048;
/// Units in a cache line.
const LINE: usize = 8;
/// Batch norm treats shorter planes as columns, and walks across the batch.
const SHORT_PLANE: usize = 256;
/// Polls before a cooperating workgroup reads the other chunks itself.
const PATIENCE: usize = 4096;

/// A reducing step's partials: `lines` of `width` entries, each line in channel order.
#[derive(Clone, Copy, Default)]
pub(super) struct Partials {
    pub lines: usize,
    pub width: usize,
}

impl Partials {
    pub fn len(self) -> usize {
        self.lines * self.width
    }
}

pub(super) struct Tiled {
    pub step: Step,
    pub partials: Partials,
}

type Ports<'a> = &'a [(usize, Operand)];

fn lcm(a: usize, power_of_two: usize) -> usize {
    a * (power_of_two >> a.trailing_zeros().min(power_of_two.trailing_zeros()))
}

impl Place<'_> {
    /// The most units that an invocation may visit, if each access is by words.
    fn unit_budget(&self) -> usize {
        let rank =
            self.problem.needs.iter().map(|(_, need)| need.view.axes.len()).max().unwrap_or(0);
        let per_access = (self.lanes() + 1) * if rank == 0 { 1 } else { rank + 2 };
        ITERATION_BUDGET / (per_access * (port::COUNT + 1))
    }

    /// Batches of four units per invocation: as many as leave `grid` workgroups, up to `most`.
    fn rounds(&self, grid: usize, most: usize) -> usize {
        let (grid, most) = if self.target.software { (16, 32) } else { (grid, most) };
        self.units()
            .div_ceil(4 * self.target.workgroup() * grid)
            .min(most)
            .min(self.unit_budget() / 4)
    }

    /// How many invocations take neighbouring units, if a GPU wants this many. Software runs eight
    /// at a time to their end, so more would have it stride through memory.
    fn side_by_side(&self, wanted: usize) -> usize {
        if self.target.software { wanted.min(LINE) } else { wanted }
    }

    /// The most units that a run of this length touches.
    fn run_units(&self, run: usize) -> usize {
        (run + if self.splits_units(run) { self.lanes() - 1 } else { 0 }).div_ceil(self.lanes())
    }

    /// Whether invocations walk down the piece's columns rather than along its rows.
    fn has_columns(&self) -> bool {
        let whole = self.piece.whole;
        whole.scope != Scope::Row && whole.size.outer > 1 && whole.size.inner < SHORT_PLANE
    }

    /// Units after which lanes are back in the same channels. It is stretched to whole cache lines
    /// if that leaves a sample at least `rows` rows.
    fn period(&self, rows: usize) -> usize {
        let size = self.piece.size;
        let least = lcm(size.width(), self.lanes()) / self.lanes();
        let aligned = lcm(least, LINE);
        if aligned.saturating_mul(rows) <= size.sample_len() / self.lanes() {
            aligned
        } else {
            least
        }
    }

    /// A step whose teams take runs of this length.
    fn rows_step(
        &self,
        stage: Stage,
        table: &Table,
        ports: Ports,
        run: usize,
        team: usize,
    ) -> Step {
        let size = self.piece.size;
        let mut step = self.step(stage, table, ports);
        let parameters_aligned = step.has_aligned_parameters();
        let switches = &mut step.switches;
        let by_channel = switches.scale_array || switches.bias_array || switches.lengths;
        let (changes, quads_are_whole) = match size.inner {
            inner if run <= inner || !by_channel => (ChannelChanges::Never, true),
            1 => (ChannelChanges::EveryElement, parameters_aligned),
            inner => (ChannelChanges::EveryLine, inner % 4 == 0),
        };
        switches.channel_changes = changes;
        switches.ragged = self.splits_units(run) || !quads_are_whole;
        let tiling = &mut step.job.tiling;
        (tiling.team, tiling.chunks, tiling.rounds) = (team as u32, 1, 1);
        (tiling.runs, tiling.run_length) = ((size.len() / run) as u32, run as u32);
        step
    }

    /// Invocations for `units` units at `each` apiece, but enough side by side to fill a sector.
    fn team(&self, units: usize, each: usize) -> usize {
        units.div_ceil(each).max(units.min(4)).next_power_of_two().min(self.target.workgroup())
    }

    /// Stage 1. With `by_channel`, no partial mixes channels, as parameter gradients need.
    pub fn reduction(&self, table: &Table, ports: Ports, by_channel: bool) -> Tiled {
        if self.has_columns() || (by_channel && self.piece.whole.scope == Scope::Row) {
            return self.column_reduction(table, ports);
        }
        let size = self.piece.size;
        let run = size.inner * if by_channel { 1 } else { size.group };
        let (units, most) = (self.run_units(run), self.rounds(4 * FULL_GRID, 4));
        let team = self.side_by_side(self.team(units, 4 * most));
        let chunks = units.div_ceil(4 * team * most);
        let mut step = self.rows_step(Stage::ReduceRows, table, ports, run, team);
        step.job.tiling.chunks = chunks as u32;
        step.job.tiling.rounds = units.div_ceil(4 * team * chunks) as u32;
        let partials =
            Partials { lines: size.samples * size.outer, width: size.width() / run * chunks };
        Tiled { step: step.spread(partials.len() * team), partials }
    }

    fn column_reduction(&self, table: &Table, ports: Ports) -> Tiled {
        let (size, lanes, workgroup) = (self.piece.size, self.lanes(), self.target.workgroup());
        let most = self.rounds(FULL_GRID, 16);
        let period = self.period(4 * most * workgroup / LINE);
        let rows = self.run_units(size.sample_len()).div_ceil(period);
        // A tile is one cache line wide, or wider if the columns are too short to occupy it.
        let tile_rows = rows.div_ceil(4).next_power_of_two().clamp(lanes, workgroup / LINE);
        let team = (workgroup / tile_rows).min(period.next_power_of_two());
        let batch_rows = 4 * workgroup / team;
        let chunks = rows.div_ceil(batch_rows * most);
        let mut step = self.step(Stage::ReduceColumns, table, ports);
        step.switches.ragged = step.switches.row_sets && self.splits_units(size.width());
        let tiling = &mut step.job.tiling;
        (tiling.team, tiling.tile_units, tiling.period) = (team as u32, team as u32, period as u32);
        (tiling.chunks, tiling.rounds) = (chunks as u32, rows.div_ceil(batch_rows * chunks) as u32);
        let lines = size.samples * chunks * (period * lanes / size.width());
        let step = step.spread(size.samples * chunks * period.div_ceil(team) * workgroup);
        Tiled { step, partials: Partials { lines, width: size.width() } }
    }

    /// Stage 2, unless a result has too many partials for one workgroup.
    pub fn merge(&self, table: &Table, merge: job::Merge) -> Option<Step> {
        let count = merge.parts as usize * merge.span as usize;
        let each = if self.target.software { 64 } else { 4 };
        let team = count.div_ceil(each).next_power_of_two().min(self.target.workgroup());
        let mut step = Step::new(Stage::Merge, self.target);
        step.kernel.backward = self.problem.is_backward();
        step.kernel.subgroups = self.target.subgroups;
        step.job.merge = merge;
        (step.job.tiling.team, step.job.tiling.partials_at) =
            (team as u32, table.partials_at as u32);
        // Long sums lose accuracy well before they meet the iteration budget.
        (count / team <= 1024).then(|| step.spread(merge.results as usize * team))
    }

    /// Stage 3.
    pub fn elementwise(&self, table: &Table, ports: Ports) -> Step {
        let size = self.piece.size;
        let across = self.side_by_side(4 * LINE);
        let row_sets = self.piece.whole.scope == Scope::Row;
        let (run, period, rounds) = if self.has_columns() {
            let period = self.period(8);
            (size.sample_len(), across.next_multiple_of(period), self.rounds(2 * FULL_GRID, 4))
        } else {
            (if row_sets { size.width() } else { size.inner }, across, self.rounds(FULL_GRID, 1))
        };
        let rounds = rounds.min(self.units().div_ceil(4 * period));
        let mut step = self.step(Stage::Normalize, table, ports);
        step.switches.ragged = if row_sets {
            self.splits_units(run) || !step.has_aligned_parameters()
        } else {
            self.splits_units(size.len())
        };
        let tiling = &mut step.job.tiling;
        (tiling.run_length, tiling.period, tiling.rounds) =
            (run as u32, period as u32, rounds as u32);
        step.spread(self.units().div_ceil(4 * rounds * period) * period)
    }

    /// The units that a fused step with this tiling left out.
    pub fn seams(&self, table: &Table, ports: Ports, fused: job::Tiling) -> Step {
        let mut step = self.step(Stage::Seams, table, ports);
        step.switches.ragged = true;
        step.job.tiling = fused;
        step.spread(fused.runs as usize + 1)
    }

    /// The length of a set, if the piece's sets are contiguous.
    fn contiguous_set(&self) -> Option<usize> {
        let size = self.piece.size;
        (self.piece.sets().len() * size.group * size.inner == size.len())
            .then_some(size.group * size.inner)
    }

    /// The least size class that holds `units` of each tensor that the reduction reads.
    fn held_class(&self, units: usize, ports: Ports) -> Option<usize> {
        let backward = self.problem.is_backward();
        let tensors = if backward {
            ports.iter().filter(|(port, _)| *port < port::RESULT).count()
        } else {
            1
        };
        HELD_CLASSES.into_iter().find(|&held| held >= units && held * tensors <= 32)
    }

    /// All three stages in one step, if the piece's sets fit on chip and the strategy wants that.
    /// The step has partials if it also sums the parameter gradients.
    pub fn fused(&self, table: &Table, ports: Ports) -> Option<Tiled> {
        let mut tiled = match self.contiguous_set() {
            Some(run) if !self.has_columns() => self.fused_rows(table, ports, run)?,
            _ => self.fused_columns(table, ports)?,
        };
        let tiling = &mut tiled.step.job.tiling;
        tiling.keeps_partials =
            (tiled.partials.len() > 0 && !tiled.step.switches.column_sums).into();
        let workgroups = tiling.workgroups as usize;
        let is_busy = workgroups >= FUSED_GRID || self.units() <= SMALL_SHARE * workgroups;
        // Software has no registers to hold a plane in, and finds it in the cache the second time.
        // It gains only where dispatches cost more than the work, and compiles large kernels slowly.
        let is_tiny = self.units() <= 2 * SMALL_SHARE && tiled.step.kernel.held == 4;
        let pays = if self.target.software { is_tiny } else { is_busy };
        (pays || self.target.strategy == Strategy::Fused).then_some(tiled)
    }

    fn fused_rows(&self, table: &Table, ports: Ports, run: usize) -> Option<Tiled> {
        let (size, lanes, workgroup) = (self.piece.size, self.lanes(), self.target.workgroup());
        // A unit may be shared by two runs, but not by three.
        if run + 1 < lanes && 2 * run != lanes {
            return None;
        }
        // Few invocations that hold much beat many that hold little.
        let units = self.run_units(run);
        let team = self.team(units, if units > 512 { 8 } else { 4 });
        let held = self.held_class(units.div_ceil(team), ports)?;
        let mut step = self.rows_step(Stage::FusedRows, table, ports, run, team);
        step.kernel.held = held as u32;

        let (runs, teams) = (size.len() / run, workgroup / team);
        let mut skipped = (0..lanes).find(|skipped| skipped * run % lanes == self.lead())?;
        let mut rounds = (lcm(run, lanes) / run).div_ceil(teams);
        // Taking long runs in turn can leave too few workgroups. A tiny second dispatch costs less.
        let starves = runs < FULL_GRID * teams * rounds && teams * rounds * units > SMALL_SHARE;
        if rounds > 1 && starves && self.target.strategy != Strategy::Fused {
            (step.job.tiling.seams_apart, skipped, rounds) = (1, 0, 1);
        }
        let mut partials = Partials::default();
        if self.problem.sums_parameters() && size.group == 1 {
            partials = Partials { lines: size.samples * size.outer, width: size.groups };
        } else if self.problem.sums_parameters()
            && self.piece.whole.scope == Scope::Row
            && size.samples == 1
            && !step.switches.ragged
            && held <= 8
        {
            step.switches.column_sums = true;
            rounds = runs.div_ceil(teams * FULL_GRID / 2).min(self.unit_budget() / held).min(64);
            partials = Partials { lines: runs.div_ceil(teams * rounds), width: run };
        } else if self.problem.sums_parameters() && self.piece.whole.scope != Scope::Row {
            // A second reduction would read as much as splitting does.
            return None;
        }
        (step.job.tiling.rounds, step.job.tiling.skipped_runs) = (rounds as u32, skipped as u32);
        let step = step.spread((runs + skipped).div_ceil(teams * rounds) * workgroup);
        (rounds * held <= self.unit_budget()).then_some(Tiled { step, partials })
    }

    fn fused_columns(&self, table: &Table, ports: Ports) -> Option<Tiled> {
        let (size, lanes, workgroup) = (self.piece.size, self.lanes(), self.target.workgroup());
        let mut step = self.step(Stage::FusedColumns, table, ports);
        let spans_samples = self.piece.whole.scope == Scope::Batch && size.samples > 1;
        if !self.has_columns()
            || size.inner > 1
            || spans_samples
            || self.splits_units(size.width())
            || !step.has_aligned_parameters()
            // The rows past a tile's last must still have numbers that fit 32 bits.
            || size.width() > 1 << 26
        {
            return None;
        }
        // A tile is whole groups in whole units, and as near a cache line wide as the registers allow.
        let (period, least) = (size.width() / lanes, lcm(size.group, lanes) / lanes);
        let widest = (workgroup / lanes).min(period.next_power_of_two());
        let wanted =
            LINE.max(4 * workgroup / size.outer).max(least).next_power_of_two().min(widest);
        let teams = std::iter::successors(Some(wanted), |team| Some(team / 2));
        let (team, held) = teams.take_while(|&team| team >= least).find_map(|team| {
            Some((team, self.held_class(size.outer.div_ceil(workgroup / team), ports)?))
        })?;
        let tile_units = team / least * least;
        // A lone unit is half of the least that memory delivers.
        if tile_units < period.min(2) && self.target.strategy != Strategy::Fused {
            return None;
        }
        step.kernel.held = held as u32;
        let tiling = &mut step.job.tiling;
        (tiling.team, tiling.tile_units, tiling.period, tiling.chunks) =
            (team as u32, tile_units as u32, period as u32, 1);
        let lines = if self.problem.sums_parameters() { size.samples } else { 0 };
        let step = step.spread(size.samples * period.div_ceil(tile_units) * workgroup);
        Some(Tiled { step, partials: Partials { lines, width: size.width() } })
    }

    /// One step in which several workgroups hold each set, if the strategy asks for it.
    pub fn cooperative(&self, table: &Table, ports: Ports) -> Option<Tiled> {
        let workgroup = self.target.workgroup();
        let wanted = self.target.strategy == Strategy::Cooperative && !self.target.software;
        let possible = !self.problem.is_backward()
            && !self.has_columns()
            && ports.len() + 2 <= self.target.storage_buffers();
        let run = self.contiguous_set().filter(|&run| wanted && possible && run > self.lanes())?;
        let units = self.run_units(run);
        // Each invocation collects one chunk. The fallback may read them all, which stays within
        // the iteration budget only without strides.
        let held = [8, 16].into_iter().find(|held| units <= held * workgroup * workgroup)?;
        let chunks = units.div_ceil(held * workgroup);
        let mut step = self.rows_step(Stage::Cooperative, table, ports, run, workgroup);
        step.kernel.held = held as u32;
        let tiling = &mut step.job.tiling;
        (tiling.chunks, tiling.patience, tiling.seams_apart) =
            (chunks as u32, PATIENCE as u32, self.splits_units(run).into());
        let step = step.spread(self.piece.size.len() / run * chunks * workgroup);
        (!step.switches.strided).then_some(Tiled { step, partials: Partials::default() })
    }
}
