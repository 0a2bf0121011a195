//! An operand's memory, with a stride for each dim.

use std::cell::Cell;
use std::marker::PhantomData;

use super::buffer::Line;
use super::region::Region;
use super::vector::LANES;
use crate::DType;
use crate::geometry::PerDim;
use crate::pixels::Pixels;
use crate::view::View;

/// It is like a slice of cells: any number of copies may read and write, on one thread.
#[derive(Clone, Copy)]
pub(super) struct Array<'a> {
    first: *mut u8,
    len: usize,
    /// It wraps around in an array that holds only a region.
    offset: usize,
    pub strides: &'a PerDim,
    pub dtype: DType,
    pub pixels: Option<Pixels>,
    /// How many values each address has, and how many elements lie from one to the next.
    pub fields: u8,
    pub field_stride: usize,
    pub is_writable: bool,
    /// Its stores should bypass the cache.
    pub streams: bool,
    borrow: PhantomData<&'a [Cell<u8>]>,
}

impl<'a> Array<'a> {
    #[inline]
    pub fn shared(bytes: &'a [u8], dtype: DType, view: &'a View) -> Self {
        Self {
            first: bytes.as_ptr().cast_mut(),
            len: bytes.len() >> dtype.size().ilog2(),
            offset: view.offset,
            strides: &view.strides,
            dtype,
            pixels: None,
            fields: 1,
            field_stride: 0,
            is_writable: false,
            streams: false,
            borrow: PhantomData,
        }
    }

    #[inline]
    pub fn exclusive(bytes: &'a mut [u8], dtype: DType, view: &'a View) -> Self {
        let len = bytes.len() >> dtype.size().ilog2();
        Self { first: bytes.as_mut_ptr(), len, is_writable: true, ..Self::shared(&[], dtype, view) }
    }

    /// One that holds only a region's values, in fields of `vectors` each.
    #[inline]
    pub fn local(
        lines: &'a [Line],
        [fields, vectors]: [usize; 2],
        region: &Region,
        strides: &'a PerDim,
    ) -> Self {
        Self {
            first: lines[..fields * vectors].as_ptr().cast_mut().cast(),
            len: fields * vectors * LANES,
            offset: region.address(strides).wrapping_neg(),
            strides,
            dtype: DType::F32,
            pixels: None,
            fields: fields as u8,
            field_stride: vectors * LANES,
            is_writable: true,
            streams: false,
            borrow: PhantomData,
        }
    }

    /// The same memory as another type of the same size.
    pub fn cast(self, dtype: DType, pixels: Option<Pixels>) -> Self {
        assert_eq!(dtype.size(), self.dtype.size());
        Self { dtype, pixels, ..self }
    }

    #[inline]
    pub fn has_alpha(&self) -> bool {
        self.pixels.is_some_and(Pixels::has_alpha)
    }

    /// Whether kernels need a copy, whatever its strides.
    #[inline]
    pub fn is_always_staged(&self) -> bool {
        self.dtype == DType::U8 || self.has_alpha()
    }

    pub fn with_strides(self, strides: &'a PerDim) -> Self {
        Self { strides, ..self }
    }

    /// The same memory as records of four words, with these strides in words.
    pub fn of_records(self, strides: &'a PerDim) -> Self {
        Self { strides, fields: 4, field_stride: 1, ..self }
    }

    /// A region's first element, once it is sure that `reach` more follow it in every field.
    #[inline]
    pub fn locate(&self, region: &Region, reach: usize) -> *mut u8 {
        let address = self.offset.wrapping_add(region.address(self.strides));
        let reach = reach + usize::from(self.fields - 1) * self.field_stride;
        assert!(address < self.len && reach < self.len - address);
        self.first.wrapping_add(address * self.dtype.size())
    }
}
