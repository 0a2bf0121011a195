//! Moves up to 16 elements at a time between memory of any storage type and `f32` vectors.
//!
//! Everything that touches a vector is `#[inline(always)]`, so that it is compiled into the caller
//! that has the instruction set enabled. WebAssembly has one set for the whole module. There the large
//! functions are left alone, because its compiler takes many minutes over a kernel that is all one function.
#![expect(unsafe_code, reason = "it loads and stores through pointers")]

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, mask32x16, u8x16, u16x16, u16x32, u32x16};
use half::slice::HalfFloatSliceExt;

use super::block::unrolled;
use super::cache::{STREAMED, stream};
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::{DType, Element, f16};

pub(super) const LANES: usize = 16;

pub(super) type Vector<S> = f32x16<S>;

pub(super) type Pair<S> = [Vector<S>; 2];

/// Like `fearless_simd::dispatch!`, without a copy of every kernel for SSE4.2, which gains nothing.
/// In the kernel, `VECTORS` is how many of them to take at once, and `HAS_PLAIN` is [`has_plain`].
macro_rules! dispatch {
    ($level:expr, $simd:ident => $kernel:expr) => {{
        #[cfg(target_arch = "x86_64")]
        'dispatch: {
            dispatch!(@try 'dispatch, $level.as_avx512(), 4, true, $simd => $kernel);
            dispatch!(@try 'dispatch, $level.as_avx2(), 2, true, $simd => $kernel);
            dispatch!(@try 'dispatch, $level.as_sse2(), 2, false, $simd => $kernel);
            unreachable!("SSE2 is part of x86-64")
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            dispatch!(@constants 2, cfg!(target_arch = "aarch64"));
            fearless_simd::dispatch!($level, $simd => $kernel)
        }
    }};
    (@try $label:lifetime, $token:expr, $vectors:expr, $has_plain:expr, $simd:ident => $kernel:expr) => {
        if let Some($simd) = $token {
            dispatch!(@constants $vectors, $has_plain);
            break $label fearless_simd::Simd::vectorize($simd, #[inline(always)] || $kernel);
        }
    };
    (@constants $vectors:expr, $has_plain:expr) => {
        #[allow(dead_code)]
        const VECTORS: usize = $vectors;
        #[allow(dead_code)]
        const HAS_PLAIN: bool = $has_plain;
    };
}
pub(super) use dispatch;

/// Whether plain variants of the kernels are worth the time that they take to compile.
#[inline]
pub(super) fn has_plain(level: fearless_simd::Level) -> bool {
    dispatch!(level, _simd => HAS_PLAIN)
}

/// Some lanes from the first on, with a bit for each. It has up to four vectors' worth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Mask(u64);

impl Mask {
    #[inline(always)]
    pub fn first(len: usize) -> Self {
        Self(if len < 64 { (1 << len) - 1 } else { u64::MAX })
    }

    /// The lanes that follow some vectors.
    #[inline(always)]
    pub fn after(self, index: usize) -> Self {
        Self(self.0 >> (index * LANES))
    }

    /// The bits of the first `lanes`.
    #[inline(always)]
    pub fn bits(self, lanes: usize) -> u64 {
        self.0 & Self::first(lanes).0
    }

    /// The first vector's lanes from `chosen`, and the others from `other`.
    #[inline(always)]
    pub fn select<S: Simd>(self, chosen: Vector<S>, other: Vector<S>) -> Vector<S> {
        mask32x16::from_bitmask(chosen.simd, self.bits(LANES)).select(chosen, other)
    }
}

/// The bits in a vector register. As a constant, it keeps code for other processors from being compiled.
const fn register_bits<S: Simd>() -> usize {
    size_of::<S::f32s>() * 8
}

/// Reads some lanes. The others are 0.
///
/// # Safety
/// Those elements must be valid for reads. They need not be aligned.
#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
pub(super) unsafe fn load<S: Simd, T: Element>(simd: S, from: *const T, mask: Mask) -> Vector<S> {
    // SAFETY: the caller's promise.
    unsafe {
        if const { size_of::<T>() == 4 } {
            Vector::load_array(simd, read_lanes(simd, from.cast(), mask))
        } else if const { size_of::<T>() == 1 } {
            let (low, high) = u8x16::load_array(simd, read_lanes(simd, from.cast(), mask)).widen();
            let (low, high) = low.combine(high).widen();
            low.combine(high).bitcast::<i32x16<S>>().to_float()
        } else {
            let halves = u16x16::load_array(simd, read_lanes(simd, from.cast(), mask));
            widen::<S, T>(halves.combine(halves))[0]
        }
    }
}

/// The same for two vectors, which fill a cache line in a 16-bit type.
///
/// # Safety
/// As for [`load`].
#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
pub(super) unsafe fn load_pair<S: Simd, T: Element>(
    simd: S,
    from: *const T,
    mask: Mask,
) -> Pair<S> {
    // SAFETY: the caller's promise.
    unsafe {
        if const { size_of::<T>() == 4 } {
            [load(simd, from, mask), load(simd, from.wrapping_add(LANES), mask.after(1))]
        } else {
            widen::<S, T>(u16x32::load_array(simd, read_lanes(simd, from.cast(), mask)))
        }
    }
}

/// # Safety
/// The element must be valid for reads. It need not be aligned.
#[inline(always)]
pub(super) unsafe fn load_one<T: Element>(from: *const T) -> f32 {
    // SAFETY: the caller's promise.
    let value = unsafe { from.read_unaligned() };
    // A call would push the surrounding loop's vectors out of their registers.
    if const { matches!(T::DTYPE, DType::F16) } {
        bytemuck::cast::<T, f16>(value).to_f32_const()
    } else {
        value.into()
    }
}

/// # Safety
/// The element must be valid for reads and writes. It need not be aligned.
#[inline(always)]
pub(super) unsafe fn add_one(to: *mut f32, term: f32) {
    // SAFETY: the caller's promise.
    unsafe { to.write_unaligned(to.read_unaligned() + term) };
}

/// Writes some lanes.
///
/// # Safety
/// Those elements must be valid for writes. They need not be aligned.
#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
pub(super) unsafe fn store<S: Simd, T: Element>(value: Vector<S>, to: *mut T, mask: Mask) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { size_of::<T>() == 4 } {
            write_lanes(value.simd, *value.as_array(), to.cast(), mask);
        } else if const { size_of::<T>() == 1 } {
            let (low, high) = nearest_byte(value).bitcast::<u32x16<S>>().split();
            let (low, high) = low.narrow(high).split();
            write_lanes(value.simd, *low.narrow(high).as_array(), to.cast(), mask);
        } else {
            write_lanes(
                value.simd,
                *narrow::<S, T>([value; 2]).split().0.as_array(),
                to.cast(),
                mask,
            );
        }
    }
}

/// The same for two vectors, or else `streamed` lanes go past the cache.
///
/// # Safety
/// As for [`store`], or else for [`stream`].
#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
pub(super) unsafe fn store_pair<S: Simd, T: Element>(
    pair: Pair<S>,
    to: *mut T,
    mask: Mask,
    streamed: Option<usize>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { size_of::<T>() == 2 } {
            let halves = *narrow::<S, T>(pair).as_array();
            match streamed {
                Some(len) => {
                    stream(bytemuck::cast::<_, [[u8; STREAMED]; 4]>(halves), len * 2, to.cast())
                }
                None => write_lanes(pair[0].simd, halves, to.cast(), mask),
            }
        } else if let Some(len) = streamed {
            let singles = [*pair[0].as_array(), *pair[1].as_array()];
            stream(bytemuck::cast::<_, [[u8; STREAMED]; 8]>(singles), len * 4, to.cast());
        } else {
            store(pair[0], to, mask);
            store(pair[1], to.wrapping_add(LANES), mask.after(1));
        }
    }
}

#[inline(always)]
unsafe fn read_lanes<S: Simd, T: bytemuck::Pod, const LEN: usize>(
    _: S,
    from: *const T,
    mask: Mask,
) -> [T; LEN] {
    // SAFETY: each way reads only the mask's elements, and only AVX-512 has such wide registers.
    unsafe {
        if const { cfg!(target_arch = "x86_64") && register_bits::<S>() == 512 } {
            #[cfg(target_arch = "x86_64")]
            return x86::read_masked(from, mask.bits(LEN) as u32);
        }
        let len = mask.bits(LEN).trailing_ones() as usize;
        if len == LEN {
            return from.cast::<[T; LEN]>().read_unaligned();
        }
        #[cfg(target_arch = "x86_64")]
        if const { register_bits::<S>() == 256 && size_of::<T>() > 1 } {
            return x86::read_first(from, len);
        }
        let mut lanes = [T::zeroed(); LEN];
        copy_short(from, lanes.as_mut_ptr(), len);
        lanes
    }
}

#[inline(always)]
unsafe fn write_lanes<S: Simd, T: bytemuck::Pod, const LEN: usize>(
    _: S,
    lanes: [T; LEN],
    to: *mut T,
    mask: Mask,
) {
    // SAFETY: each way writes only the mask's elements, and only AVX-512 has such wide registers.
    unsafe {
        // Even a store of no lanes may fetch its cache line.
        if mask.bits(LEN) == 0 {
        } else if const { cfg!(target_arch = "x86_64") && register_bits::<S>() == 512 } {
            #[cfg(target_arch = "x86_64")]
            x86::write_masked(lanes, to, mask.bits(LEN) as u32);
        } else if mask.bits(LEN) == Mask::first(LEN).0 {
            to.cast::<[T; LEN]>().write_unaligned(lanes);
        } else {
            // Shared with the arm above, this would put every vector on the stack first.
            let lanes = { lanes };
            copy_short(lanes.as_ptr(), to, mask.bits(LEN).trailing_ones() as usize);
        }
    }
}

/// Copies less than a cache line, in parts that each come from one register. A call to `memcpy` would push
/// the surrounding loop's vectors out of theirs, and AVX2's masked stores are slow on AMD's processors.
#[inline(always)]
unsafe fn copy_short<T>(from: *const T, to: *mut T, len: usize) {
    let bytes = len * size_of::<T>();
    unrolled!(step in 6, of 16 => {
        let size = 32 >> step;
        if size >= size_of::<T>() && bytes & size != 0 {
            let done = bytes & !(2 * size - 1);
            // SAFETY: the callers' promises, and one side is their own variable.
            unsafe { from.cast::<u8>().add(done).copy_to_nonoverlapping(to.cast::<u8>().add(done), size) };
        }
    });
}

/// The same number, which the compiler cannot see through. Given a loop's index, it would step a pointer
/// for every operand and option, which are far more than there are registers.
#[inline(always)]
pub(super) fn opaque(#[allow(unused_mut)] mut index: usize) -> usize {
    // SAFETY: there is no instruction.
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) index, options(pure, nomem, nostack, preserves_flags));
    }
    index
}

#[inline(always)]
fn widen<S: Simd, T: Element>(halves: u16x32<S>) -> Pair<S> {
    let simd = halves.simd;
    if const { matches!(T::DTYPE, DType::BF16) } {
        let (low, high) = u16x32::splat(simd, 0).interleave(halves);
        return [low.bitcast(), high.bitcast()];
    }
    #[cfg(target_arch = "x86_64")]
    if const { register_bits::<S>() > 128 } {
        return [x86::widen(halves.split().0), x86::widen(halves.split().1)];
    }
    let mut wide = [[0.0; LANES]; 2];
    widen_f16(halves.as_array(), wide.as_flattened_mut());
    [Vector::load_array(simd, wide[0]), Vector::load_array(simd, wide[1])]
}

/// Rounds to a 16-bit type. A NaN must be quiet, as every result of arithmetic is.
#[inline(always)]
fn narrow<S: Simd, T: Element>([first, second]: Pair<S>) -> u16x32<S> {
    if const { matches!(T::DTYPE, DType::BF16) } {
        let (dropped, kept) =
            first.bitcast::<u16x32<S>>().deinterleave(second.bitcast::<u16x32<S>>());
        // To nearest even, but a NaN could be carried into 0.
        let rounds_up = (dropped | (kept & 1)).simd_gt(0x8000) & (kept + kept).simd_lt(0xff00);
        return rounds_up.select(kept + 1, kept);
    }
    #[cfg(target_arch = "x86_64")]
    if const { register_bits::<S>() > 128 } {
        return x86::narrow(first).combine(x86::narrow(second));
    }
    let mut halves = [0; 2 * LANES];
    narrow_f16([*first.as_array(), *second.as_array()].as_flattened(), &mut halves);
    u16x32::load_array(first.simd, halves)
}

/// It saturates, and NaN becomes 0.
#[inline(always)]
pub(super) fn nearest_byte<S: Simd>(value: Vector<S>) -> i32x16<S> {
    let positive = value.simd_gt(0.0).select(value, Vector::splat(value.simd, 0.0));
    // Beside 2²³, the last bit is worth 1.
    (positive.min(255.0) + 8_388_608.0).bitcast::<i32x16<S>>() & 0xff
}

#[inline(never)]
fn widen_f16(halves: &[u16], singles: &mut [f32]) {
    bytemuck::cast_slice::<u16, f16>(halves).convert_to_f32_slice(singles);
}

#[inline(never)]
fn narrow_f16(singles: &[f32], halves: &mut [u16]) {
    bytemuck::cast_slice_mut::<u16, f16>(halves).convert_from_f32_slice(singles);
}
