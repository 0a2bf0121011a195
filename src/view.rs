//! Where an operand's elements lie, along the dims of a [`Geometry`].

use std::ops::Range;

use crate::geometry::{Geometry, PerDim, Piece};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub size: usize,
    pub stride: usize,
}

/// Drops axes of one element, and joins those that continue each other. They run from the innermost.
pub(crate) fn joined(axes: impl IntoIterator<Item = Axis>) -> impl Iterator<Item = Axis> {
    let mut axes = axes.into_iter().filter(|axis| axis.size > 1).peekable();
    std::iter::from_fn(move || {
        let mut axis = axes.next()?;
        while let Some(next) = axes.next_if(|next| next.stride == axis.stride * axis.size) {
            axis.size *= next.size;
        }
        Some(axis)
    })
}

/// Gives each element of the tensor an address in an array. A stride of 0 broadcasts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct View {
    pub offset: usize,
    pub strides: PerDim,
    /// The least length of the array.
    pub extent: usize,
}

impl View {
    /// One value for all elements.
    #[cfg(feature = "cpu")]
    pub const CONSTANT: Self =
        Self { offset: 0, strides: [0; crate::geometry::MAX_DIMS], extent: 1 };

    pub fn dense(geometry: &Geometry) -> Self {
        Self { offset: 0, strides: geometry.dense_strides(|_| true), extent: geometry.size.len() }
    }

    /// From the innermost, and joined.
    pub fn axes<'a>(&'a self, geometry: &'a Geometry) -> impl Iterator<Item = Axis> + 'a {
        joined(
            (0..geometry.rank)
                .rev()
                .map(|dim| Axis { size: geometry.dims[dim], stride: self.strides[dim] }),
        )
    }

    /// In an image: the stride of the channels, which is 0 if there is one, and the axes of the pixels.
    pub fn of_pixels<'a>(
        &'a self,
        geometry: &'a Geometry,
    ) -> (usize, impl Iterator<Item = Axis> + 'a) {
        let rank = geometry.rank - usize::from(geometry.size.width() > 1);
        let axes =
            (0..rank).rev().map(|dim| Axis { size: geometry.dims[dim], stride: self.strides[dim] });
        (self.strides[rank], joined(axes))
    }

    /// Whether the elements follow each other in order.
    pub fn is_dense(&self, geometry: &Geometry) -> bool {
        let mut dims = (0..geometry.rank).rev();
        dims.try_fold(1, |stride, dim| {
            (self.strides[dim] == stride).then(|| stride * geometry.dims[dim])
        })
        .is_some()
    }

    /// From the least address of a piece to past its greatest.
    pub fn addresses(&self, piece: &Piece) -> Range<usize> {
        (0..piece.whole.rank).fold(self.offset..self.offset + 1, |range, dim| {
            let (start, stride) = (piece.start[dim], self.strides[dim]);
            range.start + start * stride..range.end + (start + piece.dims[dim] - 1) * stride
        })
    }

    /// How many elements of the array a piece has.
    pub fn len_in(&self, piece: &Piece) -> usize {
        (0..piece.whole.rank)
            .filter(|&dim| self.strides[dim] != 0)
            .map(|dim| piece.dims[dim])
            .product()
    }

    /// Whether the address changes within the innermost `len` elements.
    pub fn varies_within(&self, geometry: &Geometry, len: usize) -> bool {
        let steady = (0..geometry.rank).rev().take_while(|&dim| self.strides[dim] == 0);
        steady.map(|dim| geometry.dims[dim]).product::<usize>() < len
    }

    /// The most elements, as a power of two, that are always contiguous and aligned in the array, in
    /// groups from element `first` on.
    pub fn grain(&self, geometry: &Geometry, first: usize) -> usize {
        let mut axes = self.axes(geometry);
        let starts = match (axes.next(), axes.next()) {
            (Some(Axis { stride: 1, .. }) | None, None) => self.offset + first,
            (Some(Axis { size, stride: 1 }), Some(second)) => {
                axes.fold(self.offset | first | size | second.stride, |all, axis| all | axis.stride)
            }
            _ => 1,
        };
        1 << starts.trailing_zeros().min(16)
    }

    /// The contiguous parts of the array that hold these elements, each with its distance from the
    /// first of them.
    pub fn contiguous_parts(
        &self,
        geometry: &Geometry,
        elements: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (offset, axes): (_, smallvec::SmallVec<_, 4>) =
            (self.offset, self.axes(geometry).collect());
        let contiguous = axes.first().filter(|axis| axis.stride == 1).map_or(1, |axis| axis.size);
        let mut next = elements.start;
        std::iter::from_fn(move || {
            (next < elements.end).then(|| {
                let len = (contiguous - next % contiguous).min(elements.end - next);
                let step = |(address, left): (usize, usize), axis: &Axis| {
                    (address + left % axis.size * axis.stride, left / axis.size)
                };
                let (distance, (address, _)) =
                    (next - elements.start, axes.iter().fold((offset, next), step));
                next += len;
                (distance, address..address + len)
            })
        })
    }
}
