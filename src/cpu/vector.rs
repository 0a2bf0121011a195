//! Moves 16 elements at a time between slices of any storage type and `f32` vectors.
//!
//! Everything that touches a vector is `#[inline(always)]`, so that it is compiled into the caller
//! that has the instruction set enabled. wasm32 has no need of that, and there the largest
//! functions are left to the compiler, or a debug build would take minutes.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x16, u32x16};
use half::slice::HalfFloatSliceExt;

use crate::{DType, Element};

pub(super) const LANES: usize = 16;

pub(super) type Vector<S> = f32x16<S>;

/// Like `fearless_simd::dispatch!`, without a copy of every kernel for SSE4.2, which gains nothing.
macro_rules! dispatch {
    ($level:expr, $simd:ident => $kernel:expr) => {{
        #[cfg(target_arch = "x86_64")]
        'dispatch: {
            dispatch!(@try 'dispatch, $level.as_avx512(), $simd => $kernel);
            dispatch!(@try 'dispatch, $level.as_avx2(), $simd => $kernel);
            let $simd = $level.as_sse2().expect("SSE2 is part of x86-64");
            $kernel
        }
        #[cfg(not(target_arch = "x86_64"))]
        {
            fearless_simd::dispatch!($level, $simd => $kernel)
        }
    }};
    (@try $label:lifetime, $token:expr, $simd:ident => $kernel:expr) => {
        if let Some($simd) = $token {
            break $label fearless_simd::Simd::vectorize($simd, #[inline(always)] || $kernel);
        }
    };
}
pub(super) use dispatch;

/// One vector's worth of a span.
///
/// A span's last place overlaps the one before, which is far cheaper than a partial vector. Only a
/// span shorter than a vector has lanes that do not exist.
#[derive(Clone, Copy)]
pub(super) struct Place {
    at: usize,
    /// The lanes that exist and that no earlier place covered.
    fresh: (usize, usize),
}

/// The place for what is left of a span after its whole vectors, if anything is.
#[inline(always)]
pub(super) fn remainder(len: usize) -> Option<Place> {
    (!len.is_multiple_of(LANES)).then(|| Place::nth(len / LANES, len))
}

/// The first `count` whole vectors of a slice. Indexing these below `count` needs no check.
#[inline(always)]
pub(super) fn vectors<T>(values: &[T], count: usize) -> &[[T; LANES]] {
    &values.as_chunks().0[..count]
}

impl Place {
    #[inline(always)]
    pub fn nth(index: usize, span_len: usize) -> Self {
        let at = (index * LANES).min(span_len.saturating_sub(LANES));
        Self { at, fresh: (index * LANES - at, span_len.min(LANES)) }
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn load<S: Simd, T: Element>(self, simd: S, span: &[T]) -> Vector<S> {
        let mut short;
        let values = match span.get(self.at..self.at + LANES) {
            Some(whole) => whole,
            None => {
                short = [T::zeroed(); LANES];
                for lane in short_lanes(span.len()) {
                    short[lane] = span[lane];
                }
                &short
            }
        };
        widen(simd, values)
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn store<S: Simd, T: Element>(self, value: Vector<S>, span: &mut [T]) {
        match span.get_mut(self.at..self.at + LANES) {
            Some(whole) => whole.copy_from_slice(&narrow(value)),
            None => {
                // Shared with the other arm, this would put every vector on the stack first.
                let values = narrow(value);
                for lane in short_lanes(span.len()) {
                    span[lane] = values[lane];
                }
            }
        }
    }

    /// Zeroes the lanes that are repeated or do not exist.
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn fresh<S: Simd>(self, value: Vector<S>) -> Vector<S> {
        const LANE: [f32; LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        let lane = Vector::load_array(value.simd, LANE);
        let is_fresh = lane.simd_ge(f32::from(self.fresh.0 as u8))
            & lane.simd_lt(f32::from(self.fresh.1 as u8));
        is_fresh.select(value, Vector::splat(value.simd, 0.0))
    }

    /// Adds a vector that went through [`fresh`](Self::fresh) to per-lane sums.
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn add_to<S: Simd>(self, value: Vector<S>, sums: &mut [f32]) {
        self.store(self.load(value.simd, sums) + value, sums);
    }
}

/// For each lane, an element of a span that is shorter than a vector.
///
/// A call, even to `memcpy`, would push the surrounding loop's vectors out of their registers, and
/// unrolling would bloat every kernel. The clamp prevents the one, and `black_box` the other.
#[inline(always)]
fn short_lanes(len: usize) -> impl Iterator<Item = usize> {
    (0..std::hint::black_box(LANES)).map(move |lane| lane.min(len - 1) % LANES)
}

/// A coefficient along a span: one number, or one for each element.
pub(super) trait Coefficient: Copy {
    fn at<S: Simd>(self, simd: S, place: Place) -> Vector<S>;

    /// Vectors after which the values repeat. `vectors` looks up no more than this.
    #[inline(always)]
    fn period(self) -> usize {
        usize::MAX
    }

    /// Looks up `count` whole vectors from element `start` on, without the checks of `at`.
    fn vectors<S: Simd>(self, simd: S, start: usize, count: usize) -> impl Fn(usize) -> Vector<S>;
}

impl Coefficient for f32 {
    #[inline(always)]
    fn at<S: Simd>(self, simd: S, _: Place) -> Vector<S> {
        Vector::splat(simd, self)
    }

    #[inline(always)]
    fn vectors<S: Simd>(self, simd: S, _: usize, _: usize) -> impl Fn(usize) -> Vector<S> {
        #[inline(always)]
        move |_| Vector::splat(simd, self)
    }
}

impl Coefficient for &[f32] {
    #[inline(always)]
    fn at<S: Simd>(self, simd: S, place: Place) -> Vector<S> {
        place.load(simd, self)
    }

    #[inline(always)]
    fn vectors<S: Simd>(self, simd: S, start: usize, count: usize) -> impl Fn(usize) -> Vector<S> {
        let vectors = vectors(&self[start..], count);
        #[inline(always)]
        move |index| Vector::load_array_ref(simd, &vectors[index])
    }
}

/// Values that repeat. The slice holds one period, and the first vector again.
#[derive(Clone, Copy, Default)]
pub(super) struct Cyclic<'a>(pub &'a [f32]);

impl Coefficient for Cyclic<'_> {
    #[inline(always)]
    fn at<S: Simd>(self, simd: S, place: Place) -> Vector<S> {
        let period = self.0.len() - LANES;
        let at = if place.at < period { place.at } else { place.at % period };
        Vector::from_slice(simd, &self.0[at..at + LANES])
    }

    #[inline(always)]
    fn period(self) -> usize {
        (self.0.len() - LANES).div_ceil(LANES)
    }

    #[inline(always)]
    fn vectors<S: Simd>(self, simd: S, start: usize, count: usize) -> impl Fn(usize) -> Vector<S> {
        self.0.vectors(simd, start, count)
    }
}

#[inline(always)]
pub(super) fn widen<S: Simd, T: Element>(simd: S, values: &[T]) -> Vector<S> {
    match T::DTYPE {
        DType::F32 => Vector::from_slice(simd, bytemuck::cast_slice(values)),
        DType::BF16 => {
            let (low, high) = u16x16::from_slice(simd, bytemuck::cast_slice(values)).widen();
            (low.combine(high) << 16u32).bitcast()
        }
        DType::F16 => {
            #[cfg(target_arch = "x86_64")]
            if let Some(wide) = x86::widen(simd, bytemuck::cast_slice(values)) {
                return wide;
            }
            let mut wide = [0.0; LANES];
            bytemuck::cast_slice::<T, half::f16>(values).convert_to_f32_slice(&mut wide);
            Vector::load_array(simd, wide)
        }
    }
}

#[inline(always)]
pub(super) fn narrow<S: Simd, T: Element>(value: Vector<S>) -> [T; LANES] {
    let mut values = [T::zeroed(); LANES];
    match T::DTYPE {
        DType::F32 => value.store_slice(bytemuck::cast_slice_mut(&mut values)),
        DType::BF16 => {
            // Rounding to nearest even could carry a NaN into infinity or zero.
            let bits: u32x16<S> = value.bitcast();
            let rounded = (bits + 0x7fff + ((bits >> 16u32) & 1)) >> 16u32;
            let (low, high) =
                value.is_nan().select(u32x16::splat(value.simd, 0x7fc0), rounded).split();
            low.narrow(high).store_slice(bytemuck::cast_slice_mut(&mut values));
        }
        DType::F16 => {
            #[cfg(target_arch = "x86_64")]
            if let Some(halves) = x86::narrow(value) {
                halves.store_slice(bytemuck::cast_slice_mut(&mut values));
                return values;
            }
            bytemuck::cast_slice_mut::<T, half::f16>(&mut values)
                .convert_from_f32_slice(value.as_slice());
        }
    }
    values
}

/// `fearless_simd` has no f16 vectors. `half` converts in vectors too, but through a call.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{f32x8, kernel, u16x8, u16x16};

    use super::Vector;

    kernel!(
        #[inline(always)]
        fn widen_16(token: Avx512, halves: __m256i) -> __m512 {
            _mm512_cvtph_ps(halves)
        }
    );
    kernel!(
        #[inline(always)]
        fn widen_8(token: Avx2, halves: __m128i) -> __m256 {
            _mm256_cvtph_ps(halves)
        }
    );
    kernel!(
        #[inline(always)]
        fn narrow_16(token: Avx512, singles: __m512) -> __m256i {
            _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(singles)
        }
    );
    kernel!(
        #[inline(always)]
        fn narrow_8(token: Avx2, singles: __m256) -> __m128i {
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(singles)
        }
    );

    #[inline(always)]
    pub fn widen<S: Simd>(simd: S, halves: &[u16]) -> Option<Vector<S>> {
        let halves = u16x16::from_slice(simd, halves);
        if let Some(token) = simd.level().as_avx512() {
            return Some(widen_16(token, halves.into()).simd_into(simd));
        }
        let (token, (low, high)) = (simd.level().as_avx2()?, halves.split());
        let low: f32x8<S> = widen_8(token, low.into()).simd_into(simd);
        Some(low.combine(widen_8(token, high.into())))
    }

    #[inline(always)]
    pub fn narrow<S: Simd>(singles: Vector<S>) -> Option<u16x16<S>> {
        let simd = singles.simd;
        if let Some(token) = simd.level().as_avx512() {
            return Some(narrow_16(token, singles.into()).simd_into(simd));
        }
        let (token, (low, high)) = (simd.level().as_avx2()?, singles.split());
        let low: u16x8<S> = narrow_8(token, low.into()).simd_into(simd);
        Some(low.combine(narrow_8(token, high.into())))
    }
}
