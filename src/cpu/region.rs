//! A box of the tensor's elements.

use crate::geometry::{Geometry, MAX_DIMS, PerDim};

/// Some consecutive steps along each dim.
#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    pub rank: usize,
    pub start: PerDim,
    pub size: PerDim,
}

impl Region {
    pub fn whole(geometry: &Geometry) -> Self {
        Self { rank: geometry.rank, start: [0; MAX_DIMS], size: geometry.dims }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.size[..self.rank].iter().product()
    }

    /// How many values an array with these strides has in the region.
    pub fn len_of(&self, strides: &PerDim) -> usize {
        (0..self.rank).filter(|&dim| strides[dim] != 0).map(|dim| self.size[dim]).product()
    }

    /// How far into an array with these strides the region starts.
    #[inline]
    pub fn address(&self, strides: &PerDim) -> usize {
        self.start[..self.rank].iter().zip(strides).map(|(start, stride)| start * stride).sum()
    }

    /// The first `len` steps along a dim, and the rest.
    pub fn split(&self, dim: usize, len: usize) -> [Self; 2] {
        let [mut before, mut after] = [*self; 2];
        before.size[dim] = len;
        after.start[dim] += len;
        after.size[dim] -= len;
        [before, after]
    }

    /// The strides and the length of a dense array that has these dims, from the outermost.
    #[inline]
    pub fn dense(&self, dims: impl DoubleEndedIterator<Item = usize>) -> (PerDim, usize) {
        let (mut strides, mut len) = ([0; MAX_DIMS], 1);
        for dim in dims.rev() {
            strides[dim] = len;
            len *= self.size[dim];
        }
        (strides, len)
    }
}
