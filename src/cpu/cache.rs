//! Cache hints for tensors that are larger than the cache. They do nothing except on x86-64.
#![cfg_attr(
    target_arch = "x86_64",
    expect(unsafe_code, reason = "there is no safe streaming store")
)]
#![cfg_attr(
    not(target_arch = "x86_64"),
    expect(unused_variables, reason = "there are no hints here")
)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m256i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_stream_si256};

use fearless_simd::Simd;

use super::vector::LANES;
use crate::Element;

/// Bytes in a cache line.
const LINE: usize = 64;

/// Starts to fetch what lies `ahead` bytes after a value, whether or not anything does.
#[inline(always)]
pub(super) fn prefetch<V>(value: &V, ahead: usize) {
    // SAFETY: a prefetch is only a hint, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(value).cast::<i8>().wrapping_add(ahead));
    }
}

/// Writes memory without first reading it into the cache, as plain stores do. That saves a third of
/// a copy's traffic. What was written stays borrowed until the fence in `drop`.
#[derive(Default)]
pub(super) struct Streamer<'a>(std::marker::PhantomData<std::cell::Cell<&'a mut ()>>);

impl<'a> Streamer<'a> {
    #[inline(always)]
    pub fn fill<S: Simd, T: Element>(
        &self,
        simd: S,
        output: &'a mut [[T; LANES]],
        values: impl Fn(usize) -> [T; LANES],
    ) {
        #[cfg(target_arch = "x86_64")]
        if simd.level().as_avx2().is_some() && output.as_ptr().cast::<__m256i>().is_aligned() {
            for (index, place) in output.iter_mut().enumerate() {
                let (values, place) = (values(index), place.as_mut_ptr().cast::<__m256i>());
                for (half, bytes) in bytemuck::cast_slice::<T, [u8; 32]>(&values).iter().enumerate()
                {
                    // SAFETY: the token proves AVX. The 32 bytes are aligned and lie within
                    // `place`, which nothing else can reach before the fence.
                    unsafe { _mm256_stream_si256(place.add(half), bytemuck::cast(*bytes)) };
                }
            }
            return;
        }
        for (index, place) in output.iter_mut().enumerate() {
            *place = values(index);
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for Streamer<'_> {
    fn drop(&mut self) {
        // SAFETY: SSE is part of x86-64.
        unsafe { _mm_sfence() };
    }
}

/// `len` zeros in `store`, placed so that the one at `index` starts a cache line.
pub(super) fn aligned_zeros(store: &mut Vec<f32>, len: usize, index: usize) -> &mut [f32] {
    store.clear();
    store.resize(len + LANES, 0.0);
    let skip = store.as_ptr().wrapping_add(index).align_offset(LINE) % LANES;
    &mut store[skip..][..len]
}
