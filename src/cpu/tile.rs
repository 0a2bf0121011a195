//! Arranges a region as layers of rows, which is all that kernels know of shapes.

use smallvec::SmallVec;

use super::region::Region;
use crate::geometry::PerDim;

/// Takes `size` steps along a dim, each `step` long.
#[derive(Clone, Copy, Debug)]
pub(super) struct TileAxis {
    pub dim: usize,
    pub size: usize,
    pub step: usize,
    /// Whether it counts [`LAYERS`], [`ROWS`] or [`COLUMNS`].
    pub level: usize,
}

pub(super) const LAYERS: usize = 0;
pub(super) const ROWS: usize = 1;
pub(super) const COLUMNS: usize = 2;

#[derive(Clone, Debug)]
pub(super) struct Tile {
    pub region: Region,
    /// From the innermost. None has a size of 1.
    pub axes: SmallVec<TileAxis, 5>,
    /// How many layers, rows and columns there are.
    pub shape: [usize; 3],
}

/// How an array lies in a tile.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Placement {
    /// From one layer, row and column to the next. It is 0 only where all strides of that level are.
    pub strides: [usize; 3],
    /// Those strides tell all, and the columns are contiguous or all the same.
    pub is_regular: bool,
    /// How far the last element is from the first.
    pub reach: usize,
}

impl Tile {
    /// A tile of one element, to which axes are added.
    #[inline]
    pub fn at(region: &Region) -> Self {
        Self { region: *region, axes: SmallVec::new(), shape: [1; 3] }
    }

    /// One row of a region's elements along these dims, from the outermost.
    #[inline]
    pub fn flat(region: &Region, dims: impl DoubleEndedIterator<Item = usize>) -> Self {
        let mut tile = Self::at(region);
        dims.rev().for_each(|dim| tile.push(COLUMNS, dim, region.size[dim], 1));
        tile
    }

    /// Adds an axis outside those that are there. The rows have only one, and the layers take any more.
    #[inline]
    pub fn push(&mut self, level: usize, dim: usize, size: usize, step: usize) {
        let level = if level == ROWS && self.shape[ROWS] > 1 { LAYERS } else { level };
        if size > 1 {
            self.shape[level] *= size;
            self.axes.push(TileAxis { dim, size, step, level });
        }
    }

    #[inline]
    pub fn placement(&self, strides: &PerDim) -> Placement {
        let mut own = Placement { is_regular: true, ..Placement::default() };
        let (mut level, mut next) = (usize::MAX, 0);
        for axis in &self.axes {
            let stride = strides[axis.dim] * axis.step;
            own.is_regular &= axis.level != level || stride == next;
            if own.strides[axis.level] == 0 {
                own.strides[axis.level] = stride;
            }
            own.reach += stride * (axis.size - 1);
            (level, next) = (axis.level, stride * axis.size);
        }
        own.is_regular &= own.strides[COLUMNS] <= 1;
        own
    }
}
