//! Moves a piece between an operand, in its own type and strides, and dense `f32`.
#![expect(
    unsafe_code,
    reason = "the pieces of a strided array interleave, so no slice can part them"
)]

use std::marker::PhantomData;
use std::ops::Range;

use fearless_simd::prelude::*;
use smallvec::SmallVec;

use super::cache::{Streamer, prefetch};
use super::vector::{LANES, Place, Vector, narrow, remainder, vectors, widen};
use crate::geometry::Piece;
use crate::view::{Axis, View, joined};
use crate::{DType, Element, bf16, f16};

/// An operand that threads share, each at the elements of its own pieces.
///
/// Elements of a tensor have an address each, an array that is read and written has one view, and a
/// piece is written by one task, after the stages that read it.
#[derive(Clone, Copy)]
pub(super) struct Array<'a> {
    bytes: *mut [u8],
    is_writable: bool,
    pub dtype: DType,
    pub view: &'a View,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a borrowed slice, and tasks write disjoint elements.
unsafe impl Sync for Array<'_> {}

macro_rules! by_type {
    ($dtype:expr, $($function:ident).+($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => $($function).+::<_, f32>($($argument),*),
            DType::F16 => $($function).+::<_, f16>($($argument),*),
            DType::BF16 => $($function).+::<_, bf16>($($argument),*),
        }
    };
}

impl<'a> Array<'a> {
    pub fn shared(bytes: &'a [u8], dtype: DType, view: &'a View) -> Self {
        let bytes = std::ptr::from_ref(bytes).cast_mut();
        Self { bytes, is_writable: false, dtype, view, borrow: PhantomData }
    }

    pub fn exclusive(bytes: &'a mut [u8], dtype: DType, view: &'a View) -> Self {
        Self { bytes, is_writable: true, dtype, view, borrow: PhantomData }
    }

    #[inline(always)]
    fn locate<T>(self, range: Range<usize>) -> *mut [T] {
        assert!(range.start <= range.end && range.end <= self.bytes.len() / size_of::<T>());
        let first = self.bytes.cast::<T>().wrapping_add(range.start);
        assert!(first.is_aligned());
        std::ptr::slice_from_raw_parts_mut(first, range.len())
    }

    /// Elements of the caller's piece, which nothing writes while it holds them.
    #[inline(always)]
    pub fn part<T: Element>(self, range: Range<usize>) -> &'a [T] {
        // SAFETY: they lie within the slice, and the type's docs say why nothing writes them.
        unsafe { &*self.locate(range) }
    }

    /// Elements of the caller's piece, which it holds in no other way.
    #[inline(always)]
    pub fn part_mut<T: Element>(self, range: Range<usize>) -> &'a mut [T] {
        assert!(self.is_writable);
        // SAFETY: they lie within an exclusive slice, and belong to the caller's task alone.
        unsafe { &mut *self.locate(range) }
    }

    /// A piece's addresses, if the view is dense.
    pub fn dense_range(self, piece: &Piece) -> Range<usize> {
        let first = self.view.offset + piece.first;
        first..first + piece.size.len()
    }

    /// Writes the piece's elements to `values`, or adds them.
    #[inline(always)]
    pub fn gather<S: Simd>(self, simd: S, piece: &Piece, adds: bool, values: &mut [f32]) {
        by_type!(self.dtype, self.gather_as(simd, piece, adds, values));
    }

    #[inline(always)]
    fn gather_as<S: Simd, T: Element>(
        self,
        simd: S,
        piece: &Piece,
        adds: bool,
        values: &mut [f32],
    ) {
        for (own, address, stride) in runs(self.view, piece) {
            let (len, values) = (own.len(), &mut values[own]);
            let element = |index: usize| -> f32 {
                let address = address + index * stride;
                self.part::<T>(address..address + 1)[0].into()
            };
            let mut done = 0;
            if stride <= 1 && len >= LANES {
                let (whole, count) = (values.as_chunks_mut::<LANES>().0, len / LANES);
                let source =
                    vectors(self.part::<T>(address..address + len * stride), count * stride);
                let splat = Vector::splat(simd, element(0));
                for (index, values) in whole.iter_mut().enumerate() {
                    let new = match source.get(index) {
                        Some(source) => {
                            prefetch(source, 2048);
                            widen(simd, source)
                        }
                        None => splat,
                    };
                    *values = narrow(if adds { widen(simd, values) + new } else { new });
                }
                done = count * LANES;
            }
            for (value, index) in values[done..].iter_mut().zip(done..) {
                *value = if adds { *value + element(index) } else { element(index) };
            }
        }
    }

    /// Writes `values` to the piece's elements, past the cache if it `streams`.
    #[inline(always)]
    pub fn scatter<S: Simd>(self, simd: S, piece: &Piece, streams: bool, values: &[f32]) {
        by_type!(self.dtype, self.scatter_as(simd, piece, streams, values));
    }

    #[inline(always)]
    fn scatter_as<S: Simd, T: Element>(
        self,
        simd: S,
        piece: &Piece,
        streams: bool,
        values: &[f32],
    ) {
        let streamer = streams.then(Streamer::default);
        for (own, address, stride) in runs(self.view, piece) {
            let (len, values) = (own.len(), &values[own]);
            if stride != 1 {
                for (values, first) in
                    values.chunks(LANES).zip((address..).step_by(LANES * stride.max(1)))
                {
                    let narrowed: [T; LANES] =
                        narrow(Place::nth(0, values.len()).load(simd, values));
                    for (&value, address) in
                        narrowed[..values.len()].iter().zip((first..).step_by(stride.max(1)))
                    {
                        self.part_mut(address..address + 1)[0] = value;
                    }
                }
                continue;
            }
            let output = self.part_mut::<T>(address..address + len);
            let streamer = streamer.as_ref().filter(|_| len >= 16 * LANES);
            let start = streamer
                .map_or(0, |_| output.as_ptr().align_offset(size_of::<[T; LANES]>()) % LANES);
            let ends = [
                (start > 0).then(|| Place::nth(0, len)),
                remainder(len - start).map(|_| Place::nth((len - 1) / LANES, len)),
            ];
            for place in ends.into_iter().flatten() {
                place.store(place.load(simd, values), output);
            }
            let (whole, values) =
                (output[start..].as_chunks_mut().0, values[start..].as_chunks::<LANES>().0);
            match streamer {
                Some(streamer) => streamer.fill(
                    simd,
                    whole,
                    #[inline(always)]
                    |index| narrow(widen(simd, &values[index])),
                ),
                None => {
                    for (output, values) in whole.iter_mut().zip(values) {
                        *output = narrow(widen(simd, values));
                    }
                }
            }
        }
    }
}

/// A piece's elements in order, in runs of one stride: their numbers in the piece, the first address,
/// and the stride.
pub(super) fn runs(
    view: &View,
    piece: &Piece,
) -> impl Iterator<Item = (Range<usize>, usize, usize)> + use<> {
    let dims = (0..piece.whole.rank).rev();
    let mut axes =
        joined(dims.map(|dim| Axis { size: piece.dims[dim], stride: view.strides[dim] }));
    let run = axes.next().unwrap_or(Axis { size: 1, stride: 1 });
    let mut others: SmallVec<[_; 4]> = axes.map(|axis| (axis, 0)).collect();
    let mut address = view.addresses(piece).start;
    (0..piece.size.len()).step_by(run.size).map(move |first| {
        let own = (first..first + run.size, address, run.stride);
        for (axis, position) in &mut others {
            (*position, address) = (*position + 1, address + axis.stride);
            if *position < axis.size {
                break;
            }
            (*position, address) = (0, address - axis.size * axis.stride);
        }
        own
    })
}
