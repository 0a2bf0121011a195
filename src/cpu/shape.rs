//! Chooses, from the shape alone, how a tensor is cut into tiles and which way their sums run.
//!
//! In memory order, every problem is `[samples, across, kept, within]`, where a set spans the second
//! and the last. There are four arrangements:
//!
//! | For | Columns | Rows | Sums run |
//! | --- | --- | --- | --- |
//! | rows and planes | `within` | the rest | along each row |
//! | channels last, and batches of small planes | `kept × within` | `across` | down each column |
//! | many tiny sets | all sets | a set's elements | down, in a transposed copy |
//! | images with alpha | pixels | colours | along, in a planar copy |

use std::ops::Range;

use smallvec::SmallVec;

use super::vector::LANES;
use super::walk::MOST_TERMS;
use crate::Operand;
use crate::geometry::{MAX_DIMS, Part, PerDim};
use crate::problem::Problem;
use crate::view::View;

/// The input of a tile whose sums run along. A second look at it comes from a near cache.
const TILE_BYTES: usize = 128 << 10;
/// Columns have more to set up.
const DOWN_TILE_BYTES: usize = 256 << 10;
/// The elements in a tile that is copied.
const STAGED_TILE: usize = 16384;
/// The copies of this many pixels, in and out, stay in the nearest cache.
const STAGED_PIXELS: usize = 4096;
const MOST_ROWS: usize = 512;
/// The coefficients of this many columns stay in the nearest cache.
const MOST_COLUMNS: usize = 1024;
const WIDEST_UNCUT: usize = 4096;
/// Rows are folded together until they are this long.
const LONG_ROW_BYTES: usize = 2048;
/// The widest block of vectors that a kernel takes at once.
pub(super) const BLOCK: usize = 4 * LANES;
/// Tensors that are this large together would not stay in any cache.
pub(super) const STREAMED_BYTES: usize = 48 << 20;
pub(super) const PREFETCH_BYTES: usize = 4096;

pub(super) type Dims = SmallVec<usize, MAX_DIMS>;

/// A problem's dims by their role, and the tile that is being chosen.
pub(super) struct Shape<'a> {
    problem: &'a Problem,
    samples: Range<usize>,
    across: Range<usize>,
    pub kept: Range<usize>,
    within: Range<usize>,
    pub element_size: usize,
    pub tile: PerDim,
}

impl<'a> Shape<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        let (geometry, spanned) = (&problem.geometry, problem.geometry.spanned());
        let before = |end: usize, is: &dyn Fn(usize) -> bool| {
            end - (0..end).rev().take_while(|&dim| is(dim)).count()..end
        };
        let is_within = |dim: usize| matches!(geometry.parts[dim], Part::Group | Part::Inner);
        let mut within = before(geometry.rank, &is_within);
        if within.is_empty() {
            within = before(geometry.rank, &|dim| spanned[dim]);
        }
        let kept = before(within.start, &|dim| !spanned[dim]);
        let across = before(kept.start, &|dim| spanned[dim]);
        // Kernels read bytes from a copy.
        let element_size = match problem.need(Operand::Input).element_size() {
            1 => size_of::<f32>(),
            size => size,
        };
        Self {
            problem,
            samples: 0..across.start,
            across,
            kept,
            within,
            element_size,
            tile: [1; MAX_DIMS],
        }
    }

    fn len(&self, dims: &Range<usize>) -> usize {
        self.problem.geometry.dims[dims.clone()].iter().product()
    }

    pub fn bytes_per_element(&self) -> usize {
        self.problem.tensors().map(|desc| desc.element_size()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes_per_element().saturating_mul(self.problem.geometry.size.len())
    }

    /// The elements in a tile with this much input, or fewer if tensors are likely to be staged.
    fn room(&self, bytes: usize) -> usize {
        let geometry = &self.problem.geometry;
        let has_long_runs = |view: &View| {
            view.is_dense(geometry)
                || view
                    .axes(geometry)
                    .next()
                    .is_some_and(|run| run.stride == 1 && run.size >= BLOCK)
        };
        let is_staged = !self
            .problem
            .tensors()
            .all(|desc| desc.element_size() > 1 && has_long_runs(&desc.view));
        if is_staged { STAGED_TILE } else { bytes / self.element_size }
    }

    fn width(&self) -> usize {
        self.len(&self.kept) * self.len(&self.within)
    }

    pub fn has_tiny_sets(&self) -> bool {
        let geometry = &self.problem.geometry;
        let is_tiny = if self.across.is_empty() {
            (2..=2 * LANES).contains(&geometry.set_len())
        } else if self.width() < 2 * LANES {
            self.len(&self.samples) >= LANES && self.len(&self.across) * self.width() <= 1024
        } else {
            false
        };
        is_tiny && geometry.sets() >= LANES / 2 && self.problem.padding.is_none()
    }

    pub fn has_long_columns(&self) -> bool {
        let (rows, within) = (self.len(&self.across), self.len(&self.within));
        let is_padded_within = self.problem.padding.as_ref().is_some_and(|padding| {
            self.within.clone().any(|dim| padding.position.strides[dim] != 0)
        });
        let is_one_sweep = self.bytes() >= STREAMED_BYTES && !self.problem.sums_over_sets();
        let least_rows = match self.within.clone().last().map(|dim| self.problem.geometry.dims[dim])
        {
            None => return true,
            Some(..LANES) => 2,
            // Strips of a tensor in memory cost more than short rows do.
            Some(_) if is_one_sweep && self.width() > MOST_COLUMNS => return false,
            Some(..BLOCK) => 8,
            Some(..256) => 32,
            _ => return false,
        };
        rows >= least_rows && within <= MOST_COLUMNS && !is_padded_within
    }

    /// Gives the tile up to `room` steps along these dims together, from the innermost, and says how
    /// many it took. Cuts are even, and a multiple of `grain` where that leaves a choice.
    fn fill(&mut self, dims: Range<usize>, mut room: usize, grain: usize) -> usize {
        let mut taken = 1;
        for dim in dims.rev() {
            let size = self.problem.geometry.dims[dim];
            let own_grain = if room >= 2 * grain && taken == 1 { grain } else { 1 };
            let most = if size <= room { size } else { (room / own_grain * own_grain).max(1) };
            // A tile has one length of padding.
            let is_sample = self.problem.geometry.parts[dim] == Part::Samples;
            let most = if is_sample && self.problem.padding.is_some() { 1 } else { most };
            // A few parts should halve evenly among threads.
            let parts = size.div_ceil(most);
            let parts = if parts < 16 { parts.next_power_of_two() } else { parts };
            self.tile[dim] = size.div_ceil(parts).next_multiple_of(own_grain).min(most);
            room = if most == size { room / size } else { 1 };
            taken *= self.tile[dim];
        }
        taken
    }

    /// Whether a step along `dim` carries on where the dims after it end.
    fn continues(&self, view: &View, dim: usize) -> bool {
        view.strides[dim] == view.strides[dim + 1] * self.problem.geometry.dims[dim + 1]
    }

    fn parameters(&self) -> impl Iterator<Item = &View> {
        self.problem.layer.params().filter_map(|(operand, _)| self.problem.view(operand))
    }

    /// Returns the first dim of the columns.
    pub fn along(&mut self) -> usize {
        let (problem, end) = (self.problem, self.within.end);
        let mut first = end - 1;
        while first > self.within.start
            && (self.len(&(first..end)) < 2 * LANES
                || (problem.tensors().map(|desc| &desc.view).chain(self.parameters()))
                    .all(|view| self.continues(view, first - 1)))
        {
            first -= 1;
        }
        let room = self.room(TILE_BYTES);
        let width = self.fill(first..end, room, BLOCK);
        let adds_rows =
            problem.is_backward() && self.parameters().any(|view| view.strides[end - 1] != 0);
        let rows = (room / width).clamp(1, if adds_rows { MOST_TERMS } else { MOST_ROWS });
        if self.across.is_empty() || !problem.sums_over_sets() {
            self.fill(0..first, rows, 1);
            return first;
        }
        // Few sets keep the cluster in the cache, but each run of memory should fill a page or two.
        let within = self.fill(self.within.start..first, rows, 1);
        let run = (2 * PREFETCH_BYTES / self.element_size / width).min(rows);
        let kept = self.fill(self.kept.clone(), run.max(rows / self.len(&self.across)) / within, 1);
        self.fill(0..self.kept.start, rows / (within * kept), 1);
        first
    }

    /// Returns the fold.
    pub fn down(&mut self) -> usize {
        let (rows, room) = (self.len(&self.across), self.room(DOWN_TILE_BYTES));
        let long_row = LONG_ROW_BYTES / self.element_size;
        let most = match rows {
            ..=MOST_ROWS if self.problem.sums_over_sets() => {
                (room / rows).clamp(long_row, MOST_COLUMNS)
            }
            // Strips of wide rows cost more than coefficients from the next cache do.
            _ if self.width() <= WIDEST_UNCUT => self.width(),
            _ => MOST_COLUMNS,
        };
        let most = most.max(self.len(&self.within));
        let width = self.fill(self.kept.start..self.within.end, most, BLOCK);
        let (fold, room) = (self.fold(width, long_row), room * width.div_ceil(MOST_COLUMNS));
        let most_rows = if self.problem.is_backward() { MOST_TERMS } else { 2 * MOST_TERMS };
        let rows = self.fill(self.across.clone(), (room / width).clamp(1, most_rows * fold), fold);
        let layers = (self.room(TILE_BYTES) / (width * rows)).min(most_rows);
        self.fill(self.samples.clone(), layers, 1);
        fold
    }

    fn fold(&self, width: usize, long_row: usize) -> usize {
        let Some(dim) = self.across.clone().last().filter(|_| width == self.width()) else {
            return 1;
        };
        let stages_nothing_more =
            self.problem.tensors().all(|desc| self.continues(&desc.view, dim))
                && self.parameters().all(|view| view.strides[dim] == 0);
        if width >= 2 * LANES && !stages_nothing_more {
            return 1;
        }
        // Coefficients are written out for each column, which a few rows would not repay.
        let rows = self.problem.geometry.dims[dim];
        let most = (rows / 32).max(BLOCK / width).clamp(1, rows);
        let whole_blocks = BLOCK >> width.trailing_zeros().min(BLOCK.ilog2());
        let fold = long_row.div_ceil(width).min(most);
        let rounded = fold.next_multiple_of(whole_blocks);
        if rounded <= most && rounded * width <= MOST_COLUMNS { rounded } else { fold }
    }

    /// Puts an image's channels before its pixels, and returns the first dim of those.
    pub fn planar(&mut self, order: &mut Dims) -> usize {
        let geometry = &self.problem.geometry;
        let channels = geometry.rank - 1;
        let first = (0..channels).take_while(|&dim| geometry.parts[dim] == Part::Samples).count();
        self.tile[channels] = geometry.dims[channels];
        self.fill(first..channels, STAGED_PIXELS, BLOCK);
        order[first..].rotate_right(1);
        first + 1
    }

    /// Puts the dims of a set first, and returns the first dim of the columns.
    pub fn transposed(&mut self, order: &mut Dims) -> usize {
        let set_len = self.problem.geometry.set_len();
        self.fill(self.across.clone(), set_len, 1);
        self.fill(self.within.clone(), set_len, 1);
        let room = (STAGED_TILE / set_len).min(MOST_COLUMNS);
        let kept = self.fill(self.kept.clone(), room.max(2 * LANES), BLOCK);
        self.fill(self.samples.clone(), (room / kept).max(2 * LANES), LANES);
        let dims = [&self.across, &self.within, &self.kept, &self.samples];
        *order = dims.into_iter().flat_map(Range::clone).collect();
        self.across.len() + self.within.len()
    }
}
