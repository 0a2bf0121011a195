//! A few vectors that go through a kernel together, so that each of its branches serves them all.

use std::ops::{Add, Mul, Sub};

use fearless_simd::prelude::*;

use super::vector::{LANES, Vector};

#[derive(Clone, Copy)]
pub(super) struct Block<S: Simd, const N: usize>(pub [Vector<S>; N]);

/// A `for` loop of up to 4 or 16 steps that is sure to be unrolled. Vectors that are indexed by a variable
/// would not stay in registers.
macro_rules! unrolled {
    ($index:ident in $end:expr, of 4 => $body:expr) => {
        $crate::cpu::block::unrolled!(@ $index, $end, $body, 0 1 2 3)
    };
    ($index:ident in $end:expr, of 16 => $body:expr) => {
        $crate::cpu::block::unrolled!(@ $index, $end, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $index:ident, $end:expr, $body:expr, $($value:literal)*) => {{
        $(if const { $value < $end } {
            // A step that is left out must not be refused as out of bounds.
            let $index: usize = const { if $value < $end { $value } else { 0 } };
            $body;
        })*
    }};
}
pub(super) use unrolled;

/// The block whose vector of each index is the expression. A closure would not be sure to be inlined.
macro_rules! each {
    ($simd:expr, $index:ident => $vector:expr) => {{
        let mut block = $crate::cpu::block::Block::<_, N>::splat($simd, 0.0);
        $crate::cpu::block::unrolled!($index in N, of 4 => block.0[$index] = $vector);
        block
    }};
}
pub(super) use each;

impl<S: Simd, const N: usize> Block<S, N> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self([Vector::splat(simd, value); N])
    }

    #[inline(always)]
    pub fn simd(self) -> S {
        self.0[0].simd
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        each!(self.simd(), index => self.0[index].mul_add(factor.0[index], term.0[index]))
    }

    /// The sum of its vectors.
    #[inline(always)]
    pub fn folded(mut self) -> Vector<S> {
        for index in 0..N / 2 {
            self.0[index] += self.0[index + N / 2];
        }
        for index in 1..N / 2 {
            self.0[0] += self.0[index];
        }
        self.0[0]
    }

    /// Makes every NaN a quiet one.
    #[inline(always)]
    pub fn quiet(self) -> Self {
        let nan = Vector::splat(self.simd(), f32::NAN);
        each!(self.simd(), index => self.0[index].is_nan().select(nan, self.0[index]))
    }
}

/// The sums of the first `count` vectors, in as many lanes.
#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
pub(super) fn sums_of<S: Simd>(vectors: &[Vector<S>; LANES], count: usize) -> Vector<S> {
    let mut sums = *vectors;
    // Each round halves the lanes of each sum. One vector takes the same steps, so it gets the same bits.
    macro_rules! rounds {
        ($($half:literal)*) => {
            if count == 1 {
                $(_ = $half; let (low, high) = sums[0].interleave(sums[0]); sums[0] = low + high;)*
            } else {
                $(unrolled!(index in $half, of 16 => {
                    let (low, high) = sums[index].interleave(sums[index + $half]);
                    sums[index] = low + high;
                });)*
            }
        };
    }
    rounds!(8 4 2 1);
    sums[0]
}

/// What is added to a sum. A product is rounded only with it.
#[derive(Clone, Copy)]
pub(super) enum Term<S: Simd, const N: usize> {
    Value(Block<S, N>),
    Product(Block<S, N>, Block<S, N>),
}

impl<S: Simd, const N: usize> Term<S, N> {
    #[inline(always)]
    pub fn added_to(self, sums: Block<S, N>) -> Block<S, N> {
        match self {
            Self::Value(value) => sums + value,
            Self::Product(a, b) => a.mul_add(b, sums),
        }
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl<S: Simd, const N: usize> $trait for Block<S, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each!(self.simd(), index => self.0[index].$method(other.0[index]))
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
