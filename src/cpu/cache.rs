//! Cache hints for tensors that are larger than the cache. They do nothing except on x86-64.
#![expect(unsafe_code, reason = "there is no safe streaming store")]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__m128i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128};

/// Bytes in a cache line.
pub(super) const LINE: usize = 64;

/// What a streaming store writes, and the alignment that it needs.
pub(super) const STREAMED: usize = 16;

/// Starts to fetch what lies at an address, whether or not anything does.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch is only a hint, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
}

/// Writes memory without first reading it into the cache, as plain stores do. That saves a third of
/// a copy's traffic. It takes the first `len` bytes, which are a multiple of [`STREAMED`].
///
/// # Safety
/// The place must be aligned and valid for writes, and nothing may touch it before a [`fence`].
#[inline(always)]
pub(super) unsafe fn stream<const N: usize>(bytes: [[u8; STREAMED]; N], len: usize, to: *mut u8) {
    for (index, &bytes) in bytes.iter().enumerate() {
        if (index + 1) * STREAMED > len {
            return;
        }
        let to = to.wrapping_add(index * STREAMED);
        // SAFETY: the caller's promise, and SSE2 is part of x86-64.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            _mm_stream_si128(to.cast(), bytemuck::cast::<_, __m128i>(bytes));
            #[cfg(not(target_arch = "x86_64"))]
            to.cast::<[u8; STREAMED]>().write(bytes);
        }
    }
}

/// Waits for the streaming stores.
pub(super) fn fence() {
    // SAFETY: SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_sfence();
    }
}
