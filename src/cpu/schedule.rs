//! Chooses, from the shape alone, how a tensor is cut into tiles and which way their sums run.
//!
//! In memory order, every problem is `[samples, across, kept, within]`, where a set spans the second
//! and the last. There are three arrangements:
//!
//! | For | Columns | Rows | Sums run |
//! | --- | --- | --- | --- |
//! | rows and planes | `within` | the rest | along each row |
//! | channels last, and batches of small planes | `kept × within` | `across` | down each column |
//! | many tiny sets | all sets | a set's elements | down, in a transposed copy |

use std::ops::Range;

use smallvec::SmallVec;

use super::region::Region;
use super::tile::{COLUMNS, LAYERS, ROWS, Tile};
use super::vector::LANES;
use super::walk::{BAND, Direction, MOST_TERMS};
use crate::Operand;
use crate::geometry::{MAX_DIMS, Part, PerDim, Spanned};
use crate::problem::Problem;
use crate::view::View;

/// The input of a tile whose sums run along. A second look at it comes from a near cache.
const TILE_BYTES: usize = 128 << 10;
/// Columns have more to set up.
const DOWN_TILE_BYTES: usize = 256 << 10;
/// The elements in a tile that is copied.
const STAGED_TILE: usize = 16384;
const MOST_ROWS: usize = 512;
/// The coefficients of this many columns stay in the nearest cache.
const MOST_COLUMNS: usize = 1024;
/// Rows are folded together until they are this long.
const LONG_ROW_BYTES: usize = 2048;
/// The widest block of vectors that a kernel takes at once.
const BLOCK: usize = 4 * LANES;
/// A cluster of this much input is still in a core's own cache when it is read again.
const CACHED_BYTES: usize = 512 << 10;
/// Tensors that are this large together would not stay in any cache.
const STREAMED_BYTES: usize = 48 << 20;
/// Work on tensors of less than this together is not worth another thread.
const SERIAL_BYTES: usize = 256 << 10;
/// Setting up a sample takes longer than summing this many elements twice.
const UNSAMPLED_LEN: usize = 4096;
const PREFETCH_BYTES: usize = 4096;

type Dims = SmallVec<[usize; MAX_DIMS]>;

/// How far ahead of its loads a kernel prefetches: some steps along each of two dims, which wrap around
/// to go back.
pub(super) type Ahead = Option<[(usize, usize); 2]>;

#[derive(Clone, Debug)]
pub(super) struct Schedule {
    pub direction: Direction,
    /// From the outermost. Those from `first_column` on make a tile's columns.
    order: Dims,
    first_column: usize,
    /// How many rows a tile joins into one, where they are short.
    fold: usize,
    spanned: Spanned,
    /// The dims along which the sets differ, in the order in which tiles meet them.
    pub set_dims: Dims,
    /// Of an array of records, in words.
    pub record_strides: PerDim,
    /// The most steps along each dim in a tile.
    pub tile: PerDim,
    /// The same for a cluster, which holds whole sets if the pass sums over them.
    pub cluster: PerDim,
    /// Whether a second look at a cluster is cheap.
    is_cached: bool,
    /// Whether the moments start from a [`sample`](Self::sample).
    pub starts_from_sample: bool,
    /// Of all tensors together.
    pub bytes: usize,
    /// Regions of at most this many elements stay on one thread.
    pub serial_len: usize,
    pub streams: bool,
    ahead_of_sums: Ahead,
    ahead_of_results: Ahead,
    /// Every stage of a cluster fetches the next one, which differs along this dim.
    fetches_along: Option<usize>,
}

/// A problem's dims by their role, and the tile that is being chosen.
struct Shape<'a> {
    problem: &'a Problem,
    samples: Range<usize>,
    across: Range<usize>,
    kept: Range<usize>,
    within: Range<usize>,
    element_size: usize,
    tile: PerDim,
}

impl Schedule {
    pub fn new(problem: &Problem) -> Self {
        let mut shape = Shape::new(problem);
        let (geometry, sums) = (&problem.geometry, problem.sums_over_sets());
        let mut order: Dims = (0..geometry.rank).collect();
        let is_transposed = shape.has_tiny_sets();
        let (direction, first_column, fold) = if is_transposed {
            (Direction::Down, shape.transposed(&mut order), 1)
        } else if shape.has_long_columns() {
            (Direction::Down, shape.kept.start, shape.down())
        } else {
            (Direction::Along, shape.along(), 1)
        };
        let (tile, spanned) = (shape.tile, geometry.spanned());
        let cluster: PerDim =
            std::array::from_fn(
                |dim| if sums && spanned[dim] { geometry.dims[dim] } else { tile[dim] },
            );
        let is_cached = cluster.iter().product::<usize>() * shape.element_size <= CACHED_BYTES;
        let bytes = shape.bytes();
        let streams = bytes >= STREAMED_BYTES;

        let row_bytes = tile[first_column..].iter().product::<usize>() * fold * shape.element_size;
        let rows_ahead = |rows: usize| Some([(first_column.checked_sub(1)?, rows * fold), (0, 0)]);
        let prefetches = streams && !is_transposed;
        let fetches_along = (0..geometry.rank).rev().find(|&dim| cluster[dim] < geometry.dims[dim]);
        let fetches_along = fetches_along.filter(|_| prefetches && sums && is_cached);
        let ahead_of_results = match row_bytes {
            _ if !prefetches => None,
            ..=PREFETCH_BYTES => rows_ahead(PREFETCH_BYTES.div_ceil(row_bytes)),
            _ => Some([(geometry.rank - 1, PREFETCH_BYTES / 2 / shape.element_size), (0, 0)]),
        };
        // The processor does not foresee the zigzag down a band of rows.
        let zigzags = direction == Direction::Down && !is_transposed && !(streams && is_cached);
        let ahead_of_sums = rows_ahead(BAND).filter(|_| zigzags);
        let mut schedule = Self {
            direction,
            starts_from_sample: false,
            bytes,
            serial_len: SERIAL_BYTES / shape.bytes_per_element(),
            set_dims: order.iter().copied().filter(|&dim| !spanned[dim]).collect(),
            record_strides: problem.sets.strides.map(|stride| 4 * stride),
            order,
            first_column,
            fold,
            spanned,
            tile,
            cluster,
            is_cached,
            streams,
            ahead_of_sums,
            ahead_of_results,
            fetches_along,
        };
        let may_sample =
            problem.computes_moments() && problem.centred() && problem.padding.is_none();
        if may_sample && !is_transposed && geometry.size.len() > UNSAMPLED_LEN {
            let (_, count) = schedule.sample(&Region { size: cluster, ..Region::whole(geometry) });
            schedule.starts_from_sample = 3 * count <= geometry.set_len();
        }
        schedule
    }

    /// What a kernel prefetches in a cluster, if it `writes` results or else sums.
    #[inline]
    pub fn ahead(&self, cluster: &Region, whole: &PerDim, writes: bool) -> Ahead {
        let Some(dim) = self.fetches_along else {
            return if writes { self.ahead_of_results } else { self.ahead_of_sums };
        };
        Some(match (0..dim).rev().find(|&outer| self.cluster[outer] < whole[outer]) {
            Some(outer) if cluster.start[dim] + cluster.size[dim] == whole[dim] => {
                [(dim, cluster.start[dim].wrapping_neg()), (outer, cluster.size[outer])]
            }
            _ => [(dim, cluster.size[dim]), (0, 0)],
        })
    }

    /// Whether [`tiles`](Self::tiles) makes a single one of a region.
    #[inline]
    pub fn is_one_tile(&self, region: &Region) -> bool {
        (0..region.rank).all(|dim| region.size[dim] <= self.tile[dim])
            && (self.fold == 1 || region.size[self.first_column - 1].is_multiple_of(self.fold))
    }

    /// Visits a region as a tile, and as a second one if rows are left over from folding.
    pub fn tiles(&self, region: &Region, mut visit: impl FnMut(&Tile)) {
        if self.fold == 1 {
            return visit(&self.arrange(region));
        }
        let dim = self.first_column - 1;
        let parts = region.split(dim, region.size[dim] / self.fold * self.fold);
        parts.iter().filter(|part| part.size[dim] > 0).for_each(|part| visit(&self.arrange(part)));
    }

    #[inline]
    pub fn arrange(&self, region: &Region) -> Tile {
        let mut tile = Tile::at(region);
        for (index, &dim) in self.order.iter().enumerate().rev() {
            let size = region.size[dim];
            if self.fold > 1 && index + 1 == self.first_column {
                let fold = self.fold.min(size);
                tile.push(COLUMNS, dim, fold, 1);
                tile.push(ROWS, dim, size / fold, fold);
            } else {
                tile.push(self.level(index), dim, size, 1);
            }
        }
        tile
    }

    /// Sums that run down the rows must stay within a set.
    #[inline]
    fn level(&self, index: usize) -> usize {
        match self.direction {
            _ if index >= self.first_column => COLUMNS,
            Direction::Down if !self.spanned[self.order[index]] => LAYERS,
            _ => ROWS,
        }
    }

    /// A few elements from all over each of a cluster's sets, and how many those are.
    pub fn sample(&self, cluster: &Region) -> (Tile, usize) {
        let spanned = (0..cluster.rank).filter(|&dim| self.spanned[dim]);
        let longest = spanned.max_by_key(|&dim| cluster.size[dim]);
        let (mut tile, mut count, mut others) = (Tile::at(cluster), 1, 4);
        for (index, &dim) in self.order.iter().enumerate().rev() {
            let (level, whole) = (self.level(index), cluster.size[dim]);
            // Contiguous columns cost far less, and a poor guess costs little in the cache.
            let is_contiguous = level == COLUMNS && self.is_cached;
            let size = whole.min(match level {
                _ if !self.spanned[dim] => whole,
                COLUMNS if self.direction == Direction::Down => whole,
                COLUMNS if Some(dim) == longest || is_contiguous => BLOCK,
                _ if Some(dim) == longest && count < LANES => {
                    if whole < 256 {
                        LANES
                    } else {
                        2 * LANES
                    }
                }
                _ => std::mem::replace(&mut others, 1),
            });
            count *= if self.spanned[dim] { size } else { 1 };
            tile.push(level, dim, size, if is_contiguous { 1 } else { whole / size });
        }
        (tile, count)
    }
}

impl<'a> Shape<'a> {
    fn new(problem: &'a Problem) -> Self {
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
        let element_size = problem.need(Operand::Input).element_size();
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

    fn bytes_per_element(&self) -> usize {
        self.problem.tensors().map(|desc| desc.element_size()).sum()
    }

    fn bytes(&self) -> usize {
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
        let is_staged = !self.problem.tensors().all(|desc| has_long_runs(&desc.view));
        if is_staged { STAGED_TILE } else { bytes / self.element_size }
    }

    fn width(&self) -> usize {
        self.len(&self.kept) * self.len(&self.within)
    }

    fn has_tiny_sets(&self) -> bool {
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

    fn has_long_columns(&self) -> bool {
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
    fn along(&mut self) -> usize {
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
    fn down(&mut self) -> usize {
        let (rows, room) = (self.len(&self.across), self.room(DOWN_TILE_BYTES));
        let long_row = LONG_ROW_BYTES / self.element_size;
        let most = match rows {
            ..=MOST_ROWS if self.problem.sums_over_sets() => {
                (room / rows).clamp(long_row, MOST_COLUMNS)
            }
            _ => MOST_COLUMNS,
        };
        let most = most.max(self.len(&self.within));
        let width = self.fill(self.kept.start..self.within.end, most, BLOCK);
        let fold = self.fold(width, long_row);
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

    /// Puts the dims of a set first, and returns the first dim of the columns.
    fn transposed(&mut self, order: &mut Dims) -> usize {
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
