//! Loads and stores a block of any operand.
#![expect(unsafe_code, reason = "the addresses are checked once for the whole tile")]

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::block::{Block, Term, each, unrolled};
use super::cache::{LINE, STREAMED, prefetch};
use super::grids::{Grid, is_result};
use super::variant::Variant;
use super::vector::{
    LANES, Mask, Vector, add_one, load, load_one, load_pair, opaque, store, store_pair,
};
use crate::{DType, Element, Operand, bf16, f16};

/// Calls a method for the type of a grid, which is its first argument.
macro_rules! by_type {
    ($place:ident.$method:ident $(::<$more:tt>)? ($grid:ident $(, $argument:expr)*)) => {
        match $grid.dtype {
            DType::F32 => $place.$method::<f32 $(, $more)?>($grid $(, $argument)*),
            DType::F16 => $place.$method::<f16 $(, $more)?>($grid $(, $argument)*),
            DType::BF16 => $place.$method::<bf16 $(, $more)?>($grid $(, $argument)*),
            DType::U8 => unreachable!("bytes are staged"),
        }
    };
}

/// How much of a block may bypass the cache. A line that takes both kinds of store is slow for both.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Streamed {
    Nothing,
    /// The block starts a line, and plain stores take the last one if it is not whole.
    WholeLines,
    /// The block is a whole number of streaming stores, and so are its neighbours.
    All,
}

/// A block's position in a tile.
#[derive(Clone, Copy)]
pub(super) struct Place<'a, S, V, const N: usize> {
    pub simd: S,
    grids: &'a [Option<Grid>; Operand::COUNT],
    layer: usize,
    row: usize,
    column: usize,
    /// How many columns it has.
    len: usize,
    streamed: Streamed,
    variant: PhantomData<V>,
}

impl<'a, S: Simd, V: Variant, const N: usize> Place<'a, S, V, N> {
    pub const WHOLE: usize = N * LANES;

    /// # Safety
    /// The grids must be valid, the variant must serve them, and they must have the first row.
    #[inline(always)]
    pub unsafe fn new(simd: S, grids: &'a [Option<Grid>; Operand::COUNT]) -> Self {
        Self {
            simd,
            grids,
            layer: 0,
            row: 0,
            column: 0,
            len: 1,
            streamed: Streamed::Nothing,
            variant: PhantomData,
        }
    }

    /// # Safety
    /// The grids must have that row.
    #[inline(always)]
    pub unsafe fn in_row(self, layer: usize, row: usize) -> Self {
        Self { layer, row: opaque(row), ..self }
    }

    /// # Safety
    /// The grids must have those columns, which are at most a block. If anything is streamed, a
    /// fence must follow before any streamed result is touched again.
    #[inline(always)]
    pub unsafe fn in_columns(self, first: usize, len: usize, streamed: Streamed) -> Self {
        Self { column: opaque(first), len, streamed, ..self }
    }

    /// With what is known of it spelled out for the compiler.
    #[inline(always)]
    pub fn find(self, operand: Operand) -> Option<Grid> {
        let mut grid = self.grids[operand as usize]?;
        match (V::PLAIN, operand) {
            (Some(plain), _) => return plain.constrain(operand, grid),
            (_, Operand::Scale | Operand::Bias | Operand::BroadcastAddend) => {}
            _ if operand.is_tensor() => grid.has_columns = true,
            _ => grid.dtype = DType::F32,
        }
        Some(grid)
    }

    #[inline(always)]
    pub fn has(self, operand: Operand) -> bool {
        self.find(operand).is_some()
    }

    #[inline(always)]
    pub fn grid(self, operand: Operand) -> Grid {
        self.find(operand).expect("a kernel is given what it reads")
    }

    /// Of the block's first element, in a grid that has columns, or else of its row's.
    #[inline(always)]
    fn address<T: Element>(self, grid: Grid, field: usize) -> *mut T {
        assert!(grid.dtype == T::DTYPE && (field == 0 || field < grid.fields.into()));
        let row = self.row_address(grid).wrapping_add(field * grid.field).cast::<T>();
        row.wrapping_add(if grid.has_columns { self.column } else { 0 })
    }

    #[inline(always)]
    pub fn row_address(self, grid: Grid) -> *mut u8 {
        grid.first
            .wrapping_add(self.layer * grid.layer)
            .wrapping_add(self.row.wrapping_mul(grid.row))
    }

    #[inline(always)]
    fn mask(self, vector: usize) -> Mask {
        Mask::first(self.len).after(vector)
    }

    /// Adds a term to sums, in the lanes that exist.
    #[inline(always)]
    pub fn accumulate(self, sums: Block<S, N>, term: Term<S, N>) -> Block<S, N> {
        let new = term.added_to(sums);
        if self.len == Self::WHOLE {
            new
        } else {
            each!(self.simd, index => self.mask(index).select(new.0[index], sums.0[index]))
        }
    }

    #[inline(always)]
    pub fn tensor(self, operand: Operand) -> Block<S, N> {
        let grid = self.grid(operand);
        if V::IS_GENERAL {
            by_type!(self.load_columns(grid, 0))
        } else {
            self.load_columns::<V::Element>(grid, 0)
        }
    }

    #[inline(always)]
    pub fn parameter(self, operand: Operand) -> Block<S, N> {
        let grid = self.grid(operand);
        let [values] = if V::IS_GENERAL {
            by_type!(self.load::<1>(grid, 0))
        } else {
            self.load::<f32, 1>(grid, 0)
        };
        values
    }

    /// Some fields from `first` on.
    #[inline(always)]
    pub fn statistics<const M: usize>(self, first: usize) -> [Block<S, N>; M] {
        self.load::<f32, M>(self.grid(Operand::Statistics), first)
    }

    #[inline(always)]
    fn load<T: Element, const M: usize>(self, grid: Grid, first: usize) -> [Block<S, N>; M] {
        let mut all = [Block::splat(self.simd, 0.0); M];
        if grid.has_columns {
            unrolled!(field in M, of 4 => all[field] = self.load_columns::<T>(grid, first + field));
        } else {
            unrolled!(field in M, of 4 => {
                // SAFETY: the row is in the grid.
                let value = unsafe { load_one(self.address::<T>(grid, first + field)) };
                all[field] = Block::splat(self.simd, value);
            });
        }
        all
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn load_columns<T: Element>(self, grid: Grid, field: usize) -> Block<S, N> {
        let (first, mut values) = (self.address::<T>(grid, field), Block::splat(self.simd, 0.0));
        assert!(grid.has_columns);
        unrolled!(pair in N / 2, of 4 => {
            let (from, mask) = (first.wrapping_add(2 * pair * LANES), self.mask(2 * pair));
            // SAFETY: the block is in the grid.
            [values.0[2 * pair], values.0[2 * pair + 1]] = unsafe { load_pair(self.simd, from, mask) };
        });
        values
    }

    /// Writes a tensor, if the tile has it.
    #[inline(always)]
    pub fn store(self, operand: Operand, values: Block<S, N>) {
        assert!(is_result(operand));
        let Some(grid) = self.find(operand) else { return };
        if V::IS_GENERAL {
            by_type!(self.store_columns(grid, 0, values));
        } else {
            self.store_columns::<V::Element>(grid, 0, values);
        }
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn store_columns<T: Element>(self, grid: Grid, field: usize, values: Block<S, N>) {
        let first = self.address::<T>(grid, field);
        let streams = self.streamed != Streamed::Nothing
            && grid.streams
            && first.addr().is_multiple_of(if self.streamed == Streamed::All {
                STREAMED
            } else {
                LINE
            });
        assert!(grid.has_columns);
        unrolled!(pair in N / 2, of 4 => {
            let len = self.len.saturating_sub(2 * pair * LANES).min(2 * LANES);
            let streamed = (streams && (len == 2 * LANES || self.streamed == Streamed::All)).then_some(len);
            let (to, mask) = (first.wrapping_add(2 * pair * LANES), self.mask(2 * pair));
            // SAFETY: the block is in the grid, which is writable, and a fence follows.
            unsafe { store_pair([values.0[2 * pair], values.0[2 * pair + 1]], to, mask, streamed) };
        });
    }

    /// Adds a term to its columns' sums, or all of it to its row's.
    #[inline(always)]
    pub fn add(self, (operand, field): (Operand, usize), term: Term<S, N>) {
        assert!(is_result(operand));
        let grid = Grid { streams: false, ..self.grid(operand) };
        if grid.has_columns {
            self.store_columns::<f32>(
                grid,
                field,
                term.added_to(self.load_columns::<f32>(grid, field)),
            );
        } else {
            let total = self.accumulate(Block::splat(self.simd, -0.0), term).folded().reduce_sum();
            // SAFETY: the row is in the grid, which is writable.
            unsafe { add_one(self.address(grid, field), total) };
        }
    }

    /// Adds a lane of `totals` to the sum of each of `count` rows, from this one on.
    ///
    /// # Safety
    /// The grids must have those rows.
    #[inline(always)]
    pub unsafe fn add_to_rows(
        self,
        (operand, field): (Operand, usize),
        totals: Vector<S>,
        count: usize,
    ) {
        assert!(is_result(operand));
        let (grid, mask) = (self.grid(operand), Mask::first(count));
        let first = self.address::<f32>(grid, field);
        // SAFETY: the caller's promise, and the grid is writable.
        unsafe {
            match grid.row {
                _ if count == 1 => add_one(first, totals[0]),
                0 => {
                    add_one(first, mask.select(totals, Vector::splat(self.simd, 0.0)).reduce_sum())
                }
                4 => store(load(self.simd, first, mask) + totals, first, mask),
                _ => (0..count)
                    .for_each(|row| add_one(first.wrapping_byte_add(row * grid.row), totals[row])),
            }
        }
    }

    #[inline(always)]
    pub fn prefetch(self, operand: Operand) {
        if let Some(grid) = self.find(operand) {
            let ahead = grid.ahead.wrapping_add(self.column * grid.dtype.size());
            let first = self.row_address(grid).wrapping_add(ahead);
            let lines = Self::WHOLE * grid.dtype.size() / LINE;
            unrolled!(line in N, of 4 => if line < lines {
                prefetch(first.wrapping_add(line * LINE));
            });
        }
    }
}
