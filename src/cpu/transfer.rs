//! Moves a tile's values between an array, in any type and strides, and dense `f32`.
#![expect(unsafe_code, reason = "the addresses are checked once for the whole tile")]

use fearless_simd::prelude::*;
use fearless_simd::{Level, i32x16};
use smallvec::SmallVec;

use super::array::Array;
use super::block::unrolled;
use super::buffer::Line;
use super::tile::{ROWS, Tile};
use super::vector::{LANES, Mask, Vector, add_one, dispatch, load, load_one, nearest_byte, store};
use crate::{DType, Element, bf16, f16};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transfer {
    /// From the array.
    Gather,
    /// To the array.
    Scatter,
    /// To the array, where all values that share an address add to what is there. It spoils the copy.
    Add,
}

/// An axis with its strides in the array and in the dense copy.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    array: usize,
    copy: usize,
}

const SINGLE: Axis = Axis { size: 1, array: 1, copy: 1 };

type Axes = SmallVec<Axis, 6>;

/// `copy` has an equal share for each of the array's fields, and these strides from one layer, row and
/// column to the next. Levels with a stride of 0 are left out.
#[inline(never)]
pub(super) fn transfer(
    level: Level,
    how: Transfer,
    array: &Array,
    tile: &Tile,
    mut strides: [usize; 3],
    copy: &[Line],
) {
    let mut axes = Axes::new();
    for own in &tile.axes {
        let size = own.size + usize::from(own.level == ROWS && array.has_alpha());
        let (array, copy) = (array.strides[own.dim] * own.step, strides[own.level]);
        strides[own.level] *= size;
        if copy != 0 {
            push_joined(&mut axes, Axis { size, array, copy });
        }
    }
    let reach =
        |stride: fn(&Axis) -> usize| axes.iter().map(|axis| stride(axis) * (axis.size - 1)).sum();
    let first = array.locate(&tile.region, reach(|axis| axis.array));
    let share = copy.len() / usize::from(array.fields) * LANES;
    assert!(reach(|axis| axis.copy) < share && (how == Transfer::Gather || array.is_writable));
    if array.fields > 1 {
        axes.push(Axis { size: array.fields.into(), array: array.field_stride, copy: share });
    }
    let copy = copy.as_ptr().cast_mut().cast();
    // SAFETY: both reaches were checked, and both sides are cells or are only read.
    unsafe {
        if how == Transfer::Add {
            add_pairwise(level, &mut axes, copy);
        }
        move_all(level, how, (array.dtype, array.pixels.is_some()), first, copy, &mut axes);
    }
}

fn push_joined(axes: &mut Axes, axis: Axis) {
    match axes.last_mut() {
        Some(last)
            if (axis.array, axis.copy) == (last.array * last.size, last.copy * last.size) =>
        {
            last.size *= axis.size;
        }
        _ => axes.push(axis),
    }
}

/// Folds the copy in half along the axes that the array lacks, until few terms are left for each sum.
///
/// # Safety
/// Every address that the axes reach in the copy must be valid.
unsafe fn add_pairwise(level: Level, axes: &mut Axes, copy: *mut f32) {
    let is_long =
        |axis: &Axis| axis.array == 0 && axis.size > if axis.copy == 1 { 8 * LANES } else { 4 };
    while let Some(long) = axes.iter().rposition(is_long) {
        let (half, mut halves) = (axes[long].size / 2, Axes::new());
        axes[long].size -= half;
        for (index, axis) in axes.iter().enumerate() {
            let size = if index == long { half } else { axis.size };
            push_joined(&mut halves, Axis { size, array: axis.copy, copy: axis.copy });
        }
        let upper = copy.wrapping_add(axes[long].size * axes[long].copy);
        // SAFETY: both halves lie within the axes as they were.
        unsafe {
            move_all(level, Transfer::Add, (DType::F32, false), copy.cast(), upper, &mut halves)
        };
    }
}

/// # Safety
/// Every address that the axes reach must be valid.
unsafe fn move_all(
    level: Level,
    how: Transfer,
    (dtype, is_unorm): (DType, bool),
    array: *mut u8,
    copy: *mut f32,
    axes: &mut [Axis],
) {
    let (lanes, axes) = match axes {
        [lanes @ Axis { copy: 1, .. }, others @ ..] => (*lanes, others),
        _ => (SINGLE, axes),
    };
    let one = if is_unorm { 255.0 } else { 1.0 };
    macro_rules! run {
        ($how:expr, $type:ty) => {
            dispatch!(level, simd => {
                let mover = Mover::<_, $type, { $how as u8 }> { simd, array: array.cast(), copy, one };
                // SAFETY: the caller's promise.
                unsafe { mover.all(lanes, axes) }
            })
        };
    }
    match (how, dtype) {
        (Transfer::Gather, DType::F32) => run!(Transfer::Gather, f32),
        (Transfer::Gather, DType::F16) => run!(Transfer::Gather, f16),
        (Transfer::Gather, DType::BF16) => run!(Transfer::Gather, bf16),
        (Transfer::Gather, DType::U8) => run!(Transfer::Gather, u8),
        (Transfer::Scatter, DType::U8) => run!(Transfer::Scatter, u8),
        (Transfer::Scatter, DType::F32) => run!(Transfer::Scatter, f32),
        (Transfer::Scatter, DType::F16) => run!(Transfer::Scatter, f16),
        (Transfer::Scatter, DType::BF16) => run!(Transfer::Scatter, bf16),
        (Transfer::Add, DType::F32) => run!(Transfer::Add, f32),
        (Transfer::Add, _) => unreachable!("sums are f32"),
    }
}

/// The addresses in the array and in the copy of each step along some axes, from the innermost.
struct Steps<'a> {
    axes: &'a [Axis],
    position: [usize; 12],
    next: Option<[usize; 2]>,
}

#[inline(always)]
fn steps(axes: &[Axis]) -> Steps<'_> {
    Steps { axes, position: [0; _], next: Some([0; 2]) }
}

impl Iterator for Steps<'_> {
    type Item = [usize; 2];

    #[inline(always)]
    fn next(&mut self) -> Option<[usize; 2]> {
        let current @ [mut array, mut copy] = self.next.take()?;
        for (axis, position) in self.axes.iter().zip(&mut self.position) {
            if *position + 1 < axis.size {
                *position += 1;
                self.next = Some([array + axis.array, copy + axis.copy]);
                break;
            }
            (array, copy) = (array - *position * axis.array, copy - *position * axis.copy);
            *position = 0;
        }
        Some(current)
    }
}

/// Its methods need every address that their axes reach to be valid.
#[derive(Clone, Copy)]
struct Mover<S, T, const HOW: u8> {
    simd: S,
    array: *mut T,
    copy: *mut f32,
    /// The byte that stands for 1.
    one: f32,
}

#[expect(unsafe_op_in_unsafe_fn, reason = "all rest on the one condition")]
impl<S: Simd, T: Element, const HOW: u8> Mover<S, T, HOW> {
    const GATHERS: bool = HOW == Transfer::Gather as u8;
    const HAS_BYTES: bool = size_of::<T>() == 1;
    const ADDS: bool = HOW == Transfer::Add as u8;

    #[inline(always)]
    fn at(self, [array, copy]: [usize; 2]) -> Self {
        let array = self.array.wrapping_add(array);
        Self { array, copy: self.copy.wrapping_add(copy), ..self }
    }

    #[inline(always)]
    unsafe fn read_array(self, len: usize) -> Vector<S> {
        load(self.simd, self.array, Mask::first(len))
    }

    #[inline(always)]
    unsafe fn read_copy(self, len: usize) -> Vector<S> {
        let value = load(self.simd, self.copy, Mask::first(len));
        if Self::HAS_BYTES { value * self.one } else { value }
    }

    #[inline(always)]
    unsafe fn write_array(self, len: usize, value: Vector<S>) {
        let value = if Self::ADDS { value + self.read_array(len) } else { value };
        store(value, self.array, Mask::first(len));
    }

    #[inline(always)]
    unsafe fn write_copy(self, len: usize, value: Vector<S>) {
        let value = if Self::HAS_BYTES { value * self.one.recip() } else { value };
        store(value, self.copy, Mask::first(len));
    }

    /// `lanes` is the axis along which the copy is contiguous.
    #[inline(always)]
    unsafe fn all(self, lanes: Axis, others: &mut [Axis]) {
        if lanes.array > 1 {
            return self.transposed(lanes, others);
        }
        let (rows, others) = others.split_first().unwrap_or((&SINGLE, &[]));
        for first in steps(others) {
            for row in 0..rows.size {
                let row = self.at(first).at([row * rows.array, row * rows.copy]);
                if lanes.array == 0 {
                    row.broadcast(lanes.size)
                } else {
                    row.contiguous(lanes.size)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn contiguous(self, len: usize) {
        for first in (0..len).step_by(LANES) {
            let (own, len) = (self.at([first; 2]), (len - first).min(LANES));
            if Self::GATHERS {
                own.write_copy(len, own.read_array(len))
            } else {
                own.write_array(len, own.read_copy(len))
            }
        }
    }

    #[inline(always)]
    unsafe fn broadcast(self, len: usize) {
        let parts =
            (0..len).step_by(LANES).map(|first| (self.at([0, first]), (len - first).min(LANES)));
        if Self::GATHERS {
            let value = Vector::splat(self.simd, load_one(self.array));
            for (own, len) in parts {
                own.write_copy(len, value);
            }
        } else if Self::ADDS {
            let mut sum = Vector::splat(self.simd, 0.0);
            for (own, len) in parts {
                sum += own.read_copy(len);
            }
            add_one(self.array.cast(), sum.reduce_sum());
        }
    }

    /// Moves squares of up to 16 lanes by 16 elements that are contiguous in the array.
    #[inline(always)]
    unsafe fn transposed(self, lanes: Axis, others: &mut [Axis]) {
        others.sort_unstable_by_key(|axis| axis.array.wrapping_sub(1));
        let mut run = 1;
        let in_run = others.iter().take_while(|axis| {
            let continues = axis.array == run;
            run *= if continues { axis.size } else { 1 };
            continues
        });
        let (along_run, others) = others.split_at(in_run.count());
        // Where the lanes' runs follow each other, a whole vector may reach into the next ones. What it
        // writes there is overwritten, if one vector is all of a run.
        let may_overshoot = lanes.array == run && (Self::GATHERS || (!Self::ADDS && run <= LANES));
        let unmasked = if may_overshoot {
            lanes.size.saturating_sub(LANES.div_ceil(run)) / LANES * LANES
        } else {
            0
        };
        for first in steps(others) {
            let mut elements = steps(along_run);
            for start in (0..run).step_by(LANES) {
                let (len, mut rows) = ((run - start).min(LANES), [0; LANES]);
                rows.iter_mut().zip(&mut elements).for_each(|(row, [_, copy])| *row = copy);
                let own = self.at(first).at([start, 0]);
                // The shuffles for rows that do not exist are left out.
                match len {
                    4 if Self::HAS_BYTES && lanes.array == 4 => own.words(lanes.size, &rows),
                    ..=4 => own.squares::<4>(lanes, unmasked, &rows, len),
                    5..=8 => own.squares::<8>(lanes, unmasked, &rows, len),
                    _ => own.squares::<16>(lanes, unmasked, &rows, len),
                }
            }
        }
    }

    /// Moves `len` words, whose bytes each have a row in the copy. Shifts cost far less than shuffles.
    #[inline(always)]
    unsafe fn words(self, len: usize, rows: &[usize; LANES]) {
        let whole = len / LANES * LANES;
        for first in (0..whole).step_by(LANES) {
            self.at([4 * first, first]).vector_of_words(LANES, rows);
        }
        if whole < len {
            self.at([4 * whole, whole]).vector_of_words(len - whole, rows);
        }
    }

    #[inline(always)]
    unsafe fn vector_of_words(self, len: usize, rows: &[usize; LANES]) {
        let (array, mask) = (self.array.cast::<f32>(), Mask::first(len));
        if Self::GATHERS {
            let words: i32x16<S> = load(self.simd, array, mask).bitcast();
            unrolled!(byte in 4, of 4 => self.at([0, rows[byte]]).write_copy(len, ((words >> (8 * byte as u32)) & 0xff).to_float()));
        } else {
            let mut words = i32x16::splat(self.simd, 0);
            unrolled!(byte in 4, of 4 => words |= nearest_byte(self.at([0, rows[byte]]).read_copy(len)) << (8 * byte as u32));
            store(words.bitcast(), array, mask);
        }
    }

    /// `rows` are the addresses in the copy of `len` contiguous elements, which are at most `MOST`. The
    /// first lanes, up to `unmasked`, may move `MOST` elements of the array.
    #[inline(always)]
    unsafe fn squares<const MOST: usize>(
        self,
        lanes: Axis,
        unmasked: usize,
        rows: &[usize; LANES],
        len: usize,
    ) {
        if !Self::ADDS {
            for first in (0..unmasked).step_by(LANES) {
                self.at([first * lanes.array, first]).square::<MOST>(
                    [LANES, lanes.array],
                    &rows[..len],
                    MOST,
                );
            }
        }
        for first in (unmasked..lanes.size).step_by(LANES) {
            let count = (lanes.size - first).min(LANES);
            self.at([first * lanes.array, first]).square::<MOST>(
                [count, lanes.array],
                &rows[..len],
                len,
            );
        }
    }

    /// Moves `len` elements of the array for each of `count` lanes that lie `stride` apart.
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    unsafe fn square<const MOST: usize>(
        self,
        [count, stride]: [usize; 2],
        rows: &[usize],
        len: usize,
    ) {
        let mut square = [Vector::splat(self.simd, 0.0); LANES];
        if Self::GATHERS {
            unrolled!(lane in LANES, of 16 => square[lane] = self.at([lane.min(count - 1) * stride, 0]).read_array(len));
            square = interleave(interleave(interleave(interleave(square))));
            unrolled!(row in MOST, of 16 => if row < rows.len() { self.at([0, rows[row]]).write_copy(count, square[row]) });
        } else {
            unrolled!(row in MOST, of 16 => if row < rows.len() { square[row] = self.at([0, rows[row]]).read_copy(count) });
            square = deinterleave(deinterleave(deinterleave(deinterleave(square))));
            unrolled!(lane in LANES, of 16 => if lane < count { self.at([lane * stride, 0]).write_array(len, square[lane]) });
        }
    }
}

/// A perfect shuffle of a square's elements. Four of them transpose it.
#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
fn interleave<S: Simd>(square: [Vector<S>; LANES]) -> [Vector<S>; LANES] {
    let mut mixed = square;
    for row in 0..LANES / 2 {
        (mixed[2 * row], mixed[2 * row + 1]) = square[row].interleave(square[row + LANES / 2]);
    }
    mixed
}

#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
fn deinterleave<S: Simd>(square: [Vector<S>; LANES]) -> [Vector<S>; LANES] {
    let mut parted = square;
    for row in 0..LANES / 2 {
        (parted[row], parted[row + LANES / 2]) = square[2 * row].deinterleave(square[2 * row + 1]);
    }
    parted
}
