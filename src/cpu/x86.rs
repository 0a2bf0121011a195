//! What x86-64 has and `fearless_simd` lacks: f16 conversions, and masked loads and stores.
#![expect(unsafe_code, reason = "masked loads and stores take pointers")]

use std::arch::x86_64::*;
use std::mem::transmute_copy;

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, kernel, u16x8, u16x16};

use super::block::unrolled;
use super::vector::Vector;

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
pub(super) fn widen<S: Simd>(halves: u16x16<S>) -> Vector<S> {
    let simd = halves.simd;
    if let Some(token) = simd.level().as_avx512() {
        return widen_16(token, halves.into()).simd_into(simd);
    }
    let (token, (low, high)) =
        (simd.level().as_avx2().expect("F16C comes with AVX2"), halves.split());
    let low: f32x8<S> = widen_8(token, low.into()).simd_into(simd);
    low.combine(widen_8(token, high.into()))
}

#[inline(always)]
pub(super) fn narrow<S: Simd>(singles: Vector<S>) -> u16x16<S> {
    let simd = singles.simd;
    if let Some(token) = simd.level().as_avx512() {
        return narrow_16(token, singles.into()).simd_into(simd);
    }
    let (token, (low, high)) =
        (simd.level().as_avx2().expect("F16C comes with AVX2"), singles.split());
    let low: u16x8<S> = narrow_8(token, low.into()).simd_into(simd);
    low.combine(narrow_8(token, high.into()))
}

/// # Safety
/// It needs AVX-512, and the mask's elements must be valid for reads.
#[inline(always)]
pub(super) unsafe fn read_masked<T: Copy, const LEN: usize>(from: *const T, mask: u32) -> [T; LEN] {
    // SAFETY: the caller's promise. The other lanes are not touched.
    unsafe {
        match (size_of::<T>(), LEN) {
            (4, 16) => transmute_copy(&_mm512_maskz_loadu_ps(mask as u16, from.cast())),
            (1, 16) => transmute_copy(&_mm_maskz_loadu_epi8(mask as u16, from.cast())),
            (2, 16) => transmute_copy(&_mm256_maskz_loadu_epi16(mask as u16, from.cast())),
            (2, 32) => transmute_copy(&_mm512_maskz_loadu_epi16(mask, from.cast())),
            _ => unreachable!(),
        }
    }
}

/// # Safety
/// It needs AVX-512, and the mask's elements must be valid for writes.
#[inline(always)]
pub(super) unsafe fn write_masked<T: Copy, const LEN: usize>(
    lanes: [T; LEN],
    to: *mut T,
    mask: u32,
) {
    // SAFETY: the caller's promise. The other lanes are not touched.
    unsafe {
        match (size_of::<T>(), LEN) {
            (4, 16) => _mm512_mask_storeu_ps(to.cast(), mask as u16, transmute_copy(&lanes)),
            (1, 16) => _mm_mask_storeu_epi8(to.cast(), mask as u16, transmute_copy(&lanes)),
            (2, 16) => _mm256_mask_storeu_epi16(to.cast(), mask as u16, transmute_copy(&lanes)),
            (2, 32) => _mm512_mask_storeu_epi16(to.cast(), mask, transmute_copy(&lanes)),
            _ => unreachable!(),
        }
    }
}

/// Reads fewer than `LEN` elements, which make 32 or 64 bytes. The other lanes are 0.
///
/// # Safety
/// It needs AVX2, and those elements must be valid for reads.
#[inline(always)]
pub(super) unsafe fn read_first<T: Copy, const LEN: usize>(from: *const T, len: usize) -> [T; LEN] {
    // SAFETY: the caller's promise. The other words are not touched.
    unsafe {
        let words = _mm256_set1_epi32((len * size_of::<T>() / 4) as i32);
        let mut halves = [_mm256_setzero_si256(); 2];
        let numbers = [
            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
            _mm256_setr_epi32(8, 9, 10, 11, 12, 13, 14, 15),
        ];
        unrolled!(half in size_of::<[T; LEN]>() / 32, of 4 => {
            let first = from.cast::<i32>().wrapping_add(8 * half);
            halves[half] = _mm256_maskload_epi32(first, _mm256_cmpgt_epi32(words, numbers[half]));
            if size_of::<T>() == 2 && len % 2 == 1 {
                let odd = _mm256_set1_epi32(from.add(len - 1).cast::<u16>().read_unaligned().into());
                halves[half] = _mm256_blendv_epi8(halves[half], odd, _mm256_cmpeq_epi32(words, numbers[half]));
            }
        });
        transmute_copy(&halves)
    }
}
