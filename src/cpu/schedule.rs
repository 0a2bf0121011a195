//! Decides, once for a shape, what the tiles and clusters are and what their kernels prefetch.

use super::region::Region;
use super::shape::{BLOCK, Dims, PREFETCH_BYTES, STREAMED_BYTES, Shape};
use super::tile::{COLUMNS, LAYERS, ROWS, Tile};
use super::vector::LANES;
use super::walk::{BAND, Direction};
use crate::OperandDesc;
use crate::geometry::{PerDim, Spanned};
use crate::problem::Problem;

/// A cluster of this much input is still in a core's own cache when it is read again.
const CACHED_BYTES: usize = 512 << 10;
/// Work on tensors of less than this together is not worth another thread.
const SERIAL_BYTES: usize = 256 << 10;
/// Setting up a sample takes longer than summing this many elements twice.
const UNSAMPLED_LEN: usize = 4096;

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
    /// The rows of every tile are an image's colours.
    is_planar: bool,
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

impl Schedule {
    pub fn new(problem: &Problem) -> Self {
        let mut shape = Shape::new(problem);
        let (geometry, sums) = (&problem.geometry, problem.sums_over_sets());
        let mut order: Dims = (0..geometry.rank).collect();
        let is_planar = geometry.rank > 0 && problem.tensors().any(OperandDesc::has_alpha);
        let is_transposed = !is_planar && shape.has_tiny_sets();
        let (direction, first_column, fold) = if is_planar {
            (Direction::Along, shape.planar(&mut order), 1)
        } else if is_transposed {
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
        let prefetches = streams && !is_transposed && !is_planar;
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
            is_planar,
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
                _ if !self.spanned[dim] || (self.is_planar && dim + 1 == cluster.rank) => whole,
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
