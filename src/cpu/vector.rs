//! Moves 16 elements at a time between slices of any storage type and `f32` vectors.
//!
//! Everything that touches a vector is `#[inline(always)]`, so that it is compiled into the caller
//! that has the instruction set enabled.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, u16x16, u32x16};
use half::slice::HalfFloatSliceExt;

use crate::{DType, Element};

pub(super) const LANES: usize = 16;

pub(super) type Vector<S> = f32x16<S>;

/// One vector's worth of a span.
#[derive(Clone, Copy)]
pub(super) struct Place {
    at: usize,
    /// Lanes at the start that an earlier place already covered.
    repeated: usize,
    /// Lanes that exist. Fewer than all only if the whole span is shorter than a vector.
    len: usize,
}

/// Covers a span with places, and passes what `compute` makes of each to `commit`.
///
/// The last place overlaps the one before, which is far cheaper than a partial vector. It is
/// computed first, so that working in place never reads a result.
#[inline(always)]
pub(super) fn map_places<C, R>(
    len: usize,
    context: &mut C,
    mut compute: impl FnMut(&mut C, Place) -> R,
    mut commit: impl FnMut(&mut C, Place, R),
) {
    if len < LANES {
        let short = Place { at: 0, repeated: 0, len };
        let result = compute(context, short);
        return commit(context, short, result);
    }
    let last = Place { at: len - LANES, repeated: len.wrapping_neg() % LANES, len: LANES };
    let last_result = compute(context, last);
    for index in 0..(len - 1) / LANES {
        let place = Place { at: index * LANES, repeated: 0, len: LANES };
        let result = compute(context, place);
        commit(context, place, result);
    }
    commit(context, last, last_result);
}

/// Covers a span with places, for sums. `visit` must pass what it adds through [`Place::fresh`].
#[inline(always)]
pub(super) fn for_places(len: usize, mut visit: impl FnMut(Place)) {
    for index in 0..len / LANES {
        visit(Place { at: index * LANES, repeated: 0, len: LANES });
    }
    if len < LANES {
        visit(Place { at: 0, repeated: 0, len });
    } else if !len.is_multiple_of(LANES) {
        visit(Place { at: len - LANES, repeated: LANES - len % LANES, len: LANES });
    }
}

impl Place {
    #[inline(always)]
    pub fn load<S: Simd, T: Element>(self, simd: S, span: &[T]) -> Vector<S> {
        match span[self.at..].first_chunk() {
            Some(whole) if self.len == LANES => widen(simd, whole),
            _ => widen(simd, &padded(&span[self.at..][..self.len])),
        }
    }

    #[inline(always)]
    pub fn store<S: Simd, T: Element>(self, value: Vector<S>, span: &mut [T]) {
        span[self.at..][..self.len].copy_from_slice(&narrow(value)[..self.len]);
    }

    /// Zeroes the lanes that are repeated or do not exist.
    #[inline(always)]
    pub fn fresh<S: Simd>(self, value: Vector<S>) -> Vector<S> {
        if self.repeated == 0 && self.len == LANES {
            return value;
        }
        let lane = Vector::from_fn(value.simd, |lane| lane as f32);
        let is_fresh = lane.simd_ge(self.repeated as f32) & lane.simd_lt(self.len as f32);
        is_fresh.select(value, Vector::splat(value.simd, 0.0))
    }

    /// Adds a vector that went through [`fresh`](Self::fresh) to per-lane sums.
    #[inline(always)]
    pub fn add_to<S: Simd>(self, value: Vector<S>, sums: &mut [f32]) {
        self.store(self.load(value.simd, sums) + value, sums);
    }
}

#[inline(always)]
fn padded<T: Element>(values: &[T]) -> [T; LANES] {
    std::array::from_fn(|lane| values.get(lane).copied().unwrap_or_else(T::zeroed))
}

/// A coefficient along a span: one number, or one for each element.
pub(super) trait Coefficient: Copy {
    fn at<S: Simd>(self, simd: S, place: Place) -> Vector<S>;
}

impl Coefficient for f32 {
    #[inline(always)]
    fn at<S: Simd>(self, simd: S, _: Place) -> Vector<S> {
        Vector::splat(simd, self)
    }
}

impl Coefficient for &[f32] {
    #[inline(always)]
    fn at<S: Simd>(self, simd: S, place: Place) -> Vector<S> {
        place.load(simd, self)
    }
}

#[inline(always)]
fn widen<S: Simd, T: Element>(simd: S, values: &[T; LANES]) -> Vector<S> {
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
fn narrow<S: Simd, T: Element>(value: Vector<S>) -> [T; LANES] {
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
