//! The operations on each crate. Only rten-simd has f16; the others use AVX-512 intrinsics for it.

use bytemuck::Pod;
use half::f16;

use crate::kernel::{Ops, Plane, normalize};

/// Every method must be compiled into the caller that has the instruction set enabled.
macro_rules! inline {
    ($($method:item)*) => { $(#[inline(always)] $method)* };
}

pub mod on_fearless {
    #[cfg(target_arch = "x86_64")]
    use std::arch::x86_64::*;

    use fearless_simd::prelude::*;
    use fearless_simd::{Level, dispatch, f32x16};

    use super::*;

    #[cfg(target_arch = "x86_64")]
    fearless_simd::kernel!(
        #[inline(always)]
        fn widen(token: Avx512, from: &[f16]) -> [__m512; 2] {
            let [low, high] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(from));
            [_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)]
        }
    );
    #[cfg(target_arch = "x86_64")]
    fearless_simd::kernel!(
        #[inline(always)]
        fn narrow(token: Avx512, low: __m512, high: __m512) -> [f16; 32] {
            bytemuck::cast([_mm512_cvtps_ph::<0>(low), _mm512_cvtps_ph::<0>(high)])
        }
    );

    #[derive(Clone, Copy)]
    struct On<S>(S);

    #[rustfmt::skip]
    impl<S: Simd> Ops for On<S> {
        type Vector = f32x16<S>;
        inline! {
            fn lanes(self) -> usize { 16 }
            fn splat(self, value: f32) -> f32x16<S> { f32x16::splat(self.0, value) }
            fn add(self, a: f32x16<S>, b: f32x16<S>) -> f32x16<S> { a + b }
            fn mul_add(self, a: f32x16<S>, b: f32x16<S>, c: f32x16<S>) -> f32x16<S> {
                a.mul_add(b, c)
            }
            fn sum(self, a: f32x16<S>) -> f32 { a.reduce_sum() }
            fn load(self, from: &[f32]) -> [f32x16<S>; 2] {
                [f32x16::from_slice(self.0, &from[..16]), f32x16::from_slice(self.0, &from[16..])]
            }
            fn store(self, [low, high]: [f32x16<S>; 2], to: &mut [f32]) {
                low.store_slice(&mut to[..16]);
                high.store_slice(&mut to[16..]);
            }
            #[cfg(target_arch = "x86_64")]
            fn widen(self, from: &[f16]) -> Option<[f32x16<S>; 2]> {
                let [low, high] = widen(self.0.level().as_avx512()?, from);
                Some([low.simd_into(self.0), high.simd_into(self.0)])
            }
            #[cfg(target_arch = "x86_64")]
            fn narrow(self, [low, high]: [f32x16<S>; 2], to: &mut [f16]) -> Option<()> {
                to.copy_from_slice(&narrow(self.0.level().as_avx512()?, low.into(), high.into()));
                Some(())
            }
        }
    }

    pub fn run<T: Pod>(plane: Plane<T>) {
        dispatch!(Level::new(), simd => normalize(On(simd), plane));
    }
}

pub mod on_pulp {
    use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
    use pulp::{Arch, Simd, WithSimd};

    use super::*;

    #[derive(Clone, Copy)]
    struct On<S>(S, #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))] Arch);

    #[rustfmt::skip]
    impl<S: Simd> Ops for On<S> {
        type Vector = S::f32s;
        inline! {
            fn lanes(self) -> usize { S::F32_LANES }
            fn splat(self, value: f32) -> S::f32s { self.0.splat_f32s(value) }
            fn add(self, a: S::f32s, b: S::f32s) -> S::f32s { self.0.add_f32s(a, b) }
            fn mul_add(self, a: S::f32s, b: S::f32s, c: S::f32s) -> S::f32s {
                self.0.mul_add_e_f32s(a, b, c)
            }
            fn sum(self, a: S::f32s) -> f32 { self.0.reduce_sum_f32s(a) }
            fn load(self, from: &[f32]) -> [S::f32s; 2] { pod_read_unaligned(cast_slice(from)) }
            fn store(self, pair: [S::f32s; 2], to: &mut [f32]) {
                cast_slice_mut(to).copy_from_slice(bytes_of(&pair));
            }
            #[cfg(target_arch = "x86_64")]
            fn widen(self, from: &[f16]) -> Option<[S::f32s; 2]> {
                let (Arch::V4(v4), 16) = (self.1, S::F32_LANES) else { return None };
                let [low, high] = pod_read_unaligned(cast_slice(from));
                let pair = [v4.avx512f._mm512_cvtph_ps(low), v4.avx512f._mm512_cvtph_ps(high)];
                Some(pod_read_unaligned(bytes_of(&pair)))
            }
            #[cfg(target_arch = "x86_64")]
            fn narrow(self, pair: [S::f32s; 2], to: &mut [f16]) -> Option<()> {
                let (Arch::V4(v4), 16) = (self.1, S::F32_LANES) else { return None };
                let ([low, high], avx) = (pod_read_unaligned(bytes_of(&pair)), v4.avx512f);
                let halves = [avx._mm512_cvtps_ph::<0>(low), avx._mm512_cvtps_ph::<0>(high)];
                to.copy_from_slice(cast_slice(&halves));
                Some(())
            }
        }
    }

    impl<T: Pod> WithSimd for Plane<'_, T> {
        type Output = ();
        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            normalize(On(simd, Arch::new()), self);
        }
    }

    pub fn run<T: Pod>(plane: Plane<T>) {
        Arch::new().dispatch(plane);
    }
}

pub mod on_rten {
    use rten_simd::ops::{BitOps, Extend, NarrowSaturate, NumOps};
    use rten_simd::{Isa, SimdOp};

    use super::*;

    #[derive(Clone, Copy)]
    struct On<I>(I);

    #[rustfmt::skip]
    impl<I: Isa> Ops for On<I> {
        type Vector = I::F32;
        inline! {
            fn lanes(self) -> usize { self.0.f32().len() }
            fn splat(self, value: f32) -> I::F32 { self.0.f32().splat(value) }
            fn add(self, a: I::F32, b: I::F32) -> I::F32 { self.0.f32().add(a, b) }
            fn mul_add(self, a: I::F32, b: I::F32, c: I::F32) -> I::F32 {
                self.0.f32().mul_add(a, b, c)
            }
            fn sum(self, a: I::F32) -> f32 { self.0.f32().sum(a) }
            fn load(self, from: &[f32]) -> [I::F32; 2] {
                [self.0.f32().load(from), self.0.f32().load(&from[self.lanes()..])]
            }
            fn store(self, [low, high]: [I::F32; 2], to: &mut [f32]) {
                self.0.f32().store(low, to);
                self.0.f32().store(high, &mut to[self.lanes()..]);
            }
            fn widen(self, from: &[f16]) -> Option<[I::F32; 2]> {
                // SAFETY: both f16 types are transparent wrappers of u16.
                let from = unsafe { &*(from as *const [f16] as *const [rten_simd::f16]) };
                let halves = self.0.f16().load(from);
                Some([self.0.f16().extend_low(halves), self.0.f16().extend_high(halves)])
            }
            fn narrow(self, [low, high]: [I::F32; 2], to: &mut [f16]) -> Option<()> {
                // SAFETY: as in `widen`.
                let to = unsafe { &mut *(to as *mut [f16] as *mut [rten_simd::f16]) };
                self.0.f16().store(self.0.f32().narrow_saturate(low, high), to);
                Some(())
            }
        }
    }

    impl<T: Pod> SimdOp for Plane<'_, T> {
        type Output = ();
        #[inline(always)]
        fn eval<I: Isa>(self, isa: I) {
            normalize(On(isa), self);
        }
    }

    pub fn run<T: Pod>(plane: Plane<T>) {
        plane.dispatch();
    }
}
