//! Takes a kernel over a tile, a block at a time, and sums the terms that it returns.
#![expect(unsafe_code, reason = "it promises that places lie in the tile")]

use std::mem::MaybeUninit;
use std::ops::Range;

use fearless_simd::prelude::*;

use super::block::{Block, Term, sums_of, unrolled};
use super::buffer::Line;
use super::cache::{LINE, STREAMED, fence, prefetch};
use super::divide::SET_SUMS;
use super::grids::{Grid, Grids};
use super::place::{Place, Streamed};
use super::tile::{COLUMNS, LAYERS, ROWS};
use super::variant::{General, Plain, PlainOf, Variant};
use super::vector::{LANES, Vector, dispatch, has_plain};
use crate::{DType, Operand, bf16, f16};

/// Rows that are summed in registers, down each block of columns.
pub(super) const BAND: usize = 16;
/// Blocks that are summed in registers, along a row.
const RUN: usize = 64;
/// Shorter rows are not worth aligning or streaming.
const LONG_ROW: usize = 256;

/// Which way the elements of a set lie in a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Along,
    Down,
}

/// `f32` bears little more than this many terms that are added one after another.
pub(super) const MOST_TERMS: usize = 128;

/// Gives a sum more levels of its own until a walk adds few enough terms to each of its values. `held` is
/// the way along which the kernel holds sums in registers.
#[inline]
pub(super) fn with_few_terms(
    mut levels: [bool; 3],
    [layers, rows, width]: [usize; 3],
    held: Option<Direction>,
) -> [bool; 3] {
    let blocks = width.div_ceil(2 * LANES);
    for more in [LAYERS, COLUMNS, ROWS] {
        let terms = match (held, levels[COLUMNS]) {
            (Some(Direction::Along), false) => [layers, rows.div_ceil(LANES), blocks.div_ceil(RUN)],
            (Some(Direction::Down), true) => [layers, rows.div_ceil(BAND), 1],
            _ => [layers, rows, blocks],
        };
        if (0..3).filter(|&level| !levels[level]).map(|level| terms[level]).product::<usize>()
            <= MOST_TERMS
        {
            break;
        }
        levels[more] |= terms[more] > 1;
    }
    levels
}

/// What is done with each block. It returns a term for each of its sums.
pub(super) trait Kernel<const SUMS: usize>: Copy {
    /// The operand and the field of each sum. Those that the tile lacks are dropped.
    const SUMS: [(Operand, usize); SUMS];
    /// What it always reads, and how many fields of that.
    const READS: &[(Operand, u8)];
    /// The result at whose cache lines blocks should start.
    const RESULT: Option<Operand> = None;

    /// Whether it has no options of its own beyond those of the plain variants.
    fn is_plain(self) -> bool;

    fn at<S: Simd, V: Variant, const N: usize>(self, place: Place<S, V, N>) -> [Term<S, N>; SUMS];
}

const fn reads(operands: &[(Operand, u8)], wanted: Operand) -> bool {
    matches!(operands, [(first, _), rest @ ..] if *first as u8 == wanted as u8 || reads(rest, wanted))
}

/// Runs a kernel on every element of a tile. One that writes tensors goes along the rows in any case.
#[inline]
pub(super) fn walk<K: Kernel<SUMS>, const SUMS: usize>(
    kernel: K,
    grids: &mut Grids,
    direction: Direction,
    prefetches: bool,
) {
    macro_rules! plain {
        ($plain:expr, $type:ty) => {
            match ($plain.sets_by_column, $plain.scale_by_column && reads(K::READS, Operand::Scale))
            {
                (false, false) => walk_as::<K, PlainOf<$type, false, false>, SUMS>,
                (true, false) => walk_as::<K, PlainOf<$type, true, false>, SUMS>,
                (false, true) if const { reads(K::READS, Operand::Scale) } => {
                    walk_as::<K, PlainOf<$type, false, true>, SUMS>
                }
                (true, true) if const { reads(K::READS, Operand::Scale) } => {
                    walk_as::<K, PlainOf<$type, true, true>, SUMS>
                }
                _ => unreachable!(),
            }
        };
    }
    let has_result = K::RESULT.is_none_or(|result| grids.all()[result as usize].is_some());
    let walk = match Plain::guess(grids, direction) {
        Some(plain)
            if has_plain(grids.level) && kernel.is_plain() && has_result && plain.serves(grids) =>
        {
            match plain.dtype {
                DType::F32 => plain!(plain, f32),
                DType::F16 => plain!(plain, f16),
                DType::BF16 => plain!(plain, bf16),
                DType::U8 => unreachable!("bytes are staged"),
            }
        }
        _ => walk_as::<K, General, SUMS>,
    };
    // SAFETY: the variant serves the operands that the kernel reads and writes.
    unsafe { walk(kernel, grids, direction, prefetches) };
    if K::RESULT.is_some() && grids.streams {
        fence();
    }
    grids.finish();
}

/// # Safety
/// The variant must serve the grids, and a fence must follow if they stream.
#[inline(never)]
unsafe fn walk_as<K: Kernel<SUMS>, V: Variant, const SUMS: usize>(
    kernel: K,
    grids: &Grids,
    direction: Direction,
    prefetches: bool,
) {
    macro_rules! walk {
        ($direction:ident, $method:ident) => {
            dispatch!(grids.level, simd => run!(simd, $direction, $method))
        };
    }
    macro_rules! run {
        ($simd:ident, $direction:ident, $method:ident) => {
            if const { V::IS_GENERAL || HAS_PLAIN } {
                let simd = $simd;
                // With this on the stack, the compiler aligns the vectors that it spills there.
                std::hint::black_box(&mut MaybeUninit::<Line>::uninit());
                // The compiler can tell that no store changes a copy.
                let all = *grids.all();
                // SAFETY: the caller's promise, and no tile is empty.
                let start = unsafe { Place::<_, V, VECTORS>::new(simd, &all) };
                // Adding to -0 changes no bits, so the first addition can be left out.
                let held = [Block::splat(simd, -0.0); SUMS];
                let run = Run { kernel, direction: Direction::$direction, prefetches, held };
                run.check(start);
                // SAFETY: that is the grids' shape.
                unsafe { run.$method(start, grids.shape()) };
            } else {
                unreachable!()
            }
        };
    }
    if const { K::RESULT.is_some() } {
        walk!(Along, write_rows)
    } else if const { matches!(V::PLAIN, Some(Plain { sets_by_column: false, .. })) } {
        walk!(Along, sum_rows)
    } else if V::IS_GENERAL && direction == Direction::Along {
        walk!(Along, sum_rows)
    } else {
        walk!(Down, sum_columns)
    }
}

/// A kernel on its way along a row or down a band, with the sums that it holds in registers.
#[derive(Clone, Copy)]
struct Run<S: Simd, K, const N: usize, const SUMS: usize> {
    kernel: K,
    direction: Direction,
    prefetches: bool,
    held: [Block<S, N>; SUMS],
}

/// Its unsafe methods need the grids to have the rows and columns that they are given, and a fence to
/// follow if they stream.
#[expect(unsafe_op_in_unsafe_fn, reason = "all rest on the one condition")]
impl<S: Simd, K: Kernel<SUMS>, const N: usize, const SUMS: usize> Run<S, K, N, SUMS> {
    /// Places check these things too, but the compiler drops checks that it has seen pass.
    #[inline(always)]
    fn check<V: Variant>(&self, start: Place<S, V, N>) {
        for &(operand, fields) in K::READS {
            assert!(start.grid(operand).fields >= fields);
        }
        assert!(start.find(SET_SUMS).is_none_or(|sums| sums.fields >= 2));
        assert!(V::PLAIN.is_none() || K::RESULT.is_none_or(|result| start.has(result)));
    }

    /// Whether a sum has one address for the whole run. A set's always has.
    #[inline(always)]
    fn holds<V: Variant>(&self, place: Place<S, V, N>, operand: Operand) -> bool {
        match (place.find(operand), self.direction) {
            _ if K::RESULT.is_some() => false,
            _ if operand == SET_SUMS => true,
            (None, _) => false,
            (Some(grid), Direction::Along) => !grid.has_columns,
            (Some(grid), Direction::Down) => grid.has_columns && grid.row == 0,
        }
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    fn step<V: Variant>(&mut self, place: Place<S, V, N>) {
        if self.prefetches {
            place.prefetch(Operand::Input);
            if const { reads(K::READS, Operand::GradOutput) } {
                place.prefetch(Operand::GradOutput);
            }
            if V::IS_GENERAL {
                place.prefetch(Operand::Addend);
                place.prefetch(Operand::Residual);
                place.prefetch(Operand::GradSum);
            }
        }
        let terms = self.kernel.at(place);
        unrolled!(sum in SUMS, of 4 => {
            if self.holds(place, K::SUMS[sum].0) {
                self.held[sum] = place.accumulate(self.held[sum], terms[sum]);
            } else if const { V::IS_GENERAL || K::RESULT.is_none() } && place.has(K::SUMS[sum].0) {
                place.add(K::SUMS[sum], terms[sum]);
            }
        });
    }

    /// Goes along part of a row: whole blocks, and then what is left.
    #[inline(always)]
    unsafe fn row<V: Variant>(
        &mut self,
        row: Place<S, V, N>,
        columns: Range<usize>,
        streamed: Streamed,
    ) {
        let (whole, mut column) = (Place::<S, V, N>::WHOLE, columns.start);
        let rest = (columns.end - column) % whole;
        let last = columns.end - rest;
        while column < last {
            self.step(row.in_columns(column, whole, streamed));
            column += whole;
        }
        if rest > 0 {
            self.step(row.in_columns(last, rest, streamed));
        }
    }

    #[inline(always)]
    unsafe fn write_rows<V: Variant>(
        mut self,
        start: Place<S, V, N>,
        [layers, rows, width]: [usize; 3],
    ) {
        // The order of a sum's terms must not depend on addresses.
        let has_sums = K::SUMS.iter().any(|sum| start.has(sum.0));
        let result = K::RESULT.and_then(|result| start.find(result));
        // Otherwise rows share lines with their neighbours, which are written at another time.
        let is_seamless = |grid: Grid| {
            let is_contiguous = rows == 1 || grid.row == width * grid.dtype.size();
            grid.streams
                && is_contiguous
                && width.is_multiple_of(8)
                && width * rows >= 8 * LONG_ROW
                && (grid.first.addr() | grid.layer).is_multiple_of(STREAMED)
        };
        let has_other_results = start.has(Operand::Sum)
            || start.has(Operand::GradAddend)
            || start.has(Operand::GradResidual);
        let streamed = match result {
            // Two streams that leave lines half written evict each other's, on some processors.
            Some(grid) if is_seamless(grid) && !has_other_results => Streamed::All,
            Some(_) if width >= LONG_ROW && !has_sums => Streamed::WholeLines,
            _ => Streamed::Nothing,
        };
        let aligned = result.filter(|_| streamed == Streamed::WholeLines);
        for layer in 0..layers {
            for row in 0..rows {
                let (row, mut head) = (start.in_row(layer, row), 0);
                if let Some(grid) = aligned {
                    let first = row.row_address(grid);
                    head = (first.addr().wrapping_neg() % LINE) >> grid.dtype.size().ilog2();
                    if head > 0 {
                        self.step(row.in_columns(0, head, Streamed::Nothing));
                    }
                    if grid.streams {
                        // The ends of a row take plain stores.
                        let (later, bytes) =
                            (first.wrapping_add(2 * grid.row), width * grid.dtype.size());
                        for offset in [0, bytes - 1 - LINE, bytes - 1] {
                            prefetch(later.wrapping_add(offset));
                        }
                    }
                }
                self.row(row, head..width, streamed);
            }
        }
    }

    /// Each row leaves a vector for each sum, and those of 16 rows are reduced together.
    #[inline(always)]
    unsafe fn sum_rows<V: Variant>(self, start: Place<S, V, N>, [layers, rows, width]: [usize; 3]) {
        let run_len = RUN * Place::<S, V, N>::WHOLE;
        let mut left = [[Vector::splat(start.simd, 0.0); LANES]; SUMS];
        for layer in 0..layers {
            for first in (0..rows).step_by(LANES) {
                let count = (rows - first).min(LANES);
                for column in (0..width).step_by(run_len) {
                    for row in 0..count {
                        let mut run = self;
                        run.row(
                            start.in_row(layer, first + row),
                            column..width.min(column + run_len),
                            Streamed::Nothing,
                        );
                        unrolled!(sum in SUMS, of 4 => if self.holds(start, K::SUMS[sum].0) {
                            left[sum][row] = run.held[sum].folded();
                        });
                    }
                    unrolled!(sum in SUMS, of 4 => if start.has(K::SUMS[sum].0) && self.holds(start, K::SUMS[sum].0) {
                        start.in_row(layer, first).add_to_rows(K::SUMS[sum], sums_of(&left[sum], count), count);
                    });
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn sum_columns<V: Variant>(
        self,
        start: Place<S, V, N>,
        [layers, rows, width]: [usize; 3],
    ) {
        let whole = Place::<S, V, N>::WHOLE;
        for layer in 0..layers {
            for first in (0..rows).step_by(BAND) {
                let band = first..rows.min(first + BAND);
                for block in 0..width / whole {
                    self.band(
                        start.in_columns(block * whole, whole, Streamed::Nothing),
                        layer,
                        band.clone(),
                    );
                }
                if width % whole > 0 {
                    self.band(
                        start.in_columns(width / whole * whole, width % whole, Streamed::Nothing),
                        layer,
                        band,
                    );
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn band<V: Variant>(mut self, start: Place<S, V, N>, layer: usize, rows: Range<usize>) {
        let first = start.in_row(layer, rows.start);
        for row in rows {
            self.step(start.in_row(layer, row));
        }
        unrolled!(sum in SUMS, of 4 => if first.has(K::SUMS[sum].0) && self.holds(first, K::SUMS[sum].0) {
            first.add(K::SUMS[sum], Term::Value(self.held[sum]));
        });
    }
}
