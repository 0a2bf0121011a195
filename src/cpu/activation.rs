//! Activations and their derivatives, on vectors.

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use fearless_simd::u32x16;

use super::block::{Block, each};
use super::vector::Vector;
use crate::Activation;

/// The tanh form of GELU is `z * sigmoid(z * (LINEAR + CUBIC * z²))`.
const LINEAR: f32 = 1.595_769;
const CUBIC: f32 = 0.071_354_814;

#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: Vector<S>, from_highest: [f32; N]) -> Vector<S> {
    let mut sum = Vector::splat(x.simd, from_highest[0]);
    for coefficient in &from_highest[1..] {
        sum = sum.mul_add(x, *coefficient);
    }
    sum
}

/// `2^x`, to about 2e-7 of the result. It is 0 or infinite near the ends of the range, and anything for NaN.
#[inline(always)]
#[expect(clippy::approx_constant, reason = "the coefficient is fitted")]
fn exp2<S: Simd>(x: Vector<S>) -> Vector<S> {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    let x = x.max(-127.0).min(128.0);
    let shifted = x + ROUNDER;
    let power: Vector<S> = (shifted.bitcast::<u32x16<S>>() << 23u32).bitcast();
    // The least greatest relative error from -0.5 to 0.5.
    power
        * polynomial(
            x - (shifted - ROUNDER),
            [1.3264727e-03, 9.671513e-03, 5.5507336e-02, 2.4022242e-01, 6.93147e-01, 1.0],
        )
}

/// One over the sigmoid.
#[inline(always)]
fn sigmoid_divisor<S: Simd>(z: Vector<S>) -> Vector<S> {
    exp2(z * -LOG2_E) + 1.0
}

/// The normal distribution function and density. The first is Abramowitz and Stegun 26.2.17, which
/// is off by at most 7.5e-8.
#[inline(always)]
fn normal<S: Simd>(z: Vector<S>) -> (Vector<S>, Vector<S>) {
    let density = exp2(z * z * (-0.5 * LOG2_E)) * 0.398_942_3;
    let t = z.abs().mul_add(0.231_641_9, 1.0).recip();
    let tail = density
        * t
        * polynomial(t, [1.330_274_5, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53]);
    (z.simd_ge(0.0).select(-tail + 1.0, tail), density)
}

/// Holds `z` between two bounds, and keeps NaN.
#[inline(always)]
pub(super) fn between<S: Simd>(z: Vector<S>, low: f32, high: f32) -> Vector<S> {
    let raised = z.simd_lt(low).select(Vector::splat(z.simd, low), z);
    z.simd_gt(high).select(Vector::splat(z.simd, high), raised)
}

/// The bounds of an activation that only holds values between two.
#[inline(always)]
pub(super) fn bounds(activation: Activation) -> Option<(f32, f32)> {
    match activation {
        Activation::Relu => Some((0.0, f32::INFINITY)),
        Activation::Clamp(low, high) => Some((low, high)),
        _ => None,
    }
}

/// The slope of [`between`]. Infinity is not above an infinite bound.
#[inline(always)]
pub(super) fn step<S: Simd>(z: Vector<S>, low: f32, high: f32) -> Vector<S> {
    (z.simd_gt(low)
        & (z.simd_lt(high) | z.simd_ge(if high == f32::INFINITY { high } else { f32::NAN })))
    .select(Vector::splat(z.simd, 1.0), Vector::splat(z.simd, 0.0))
}

/// Applies an expression to each vector of a block.
macro_rules! map {
    ($block:ident, $z:ident => $value:expr) => {
        each!($block.simd(), index => {
            let $z = $block.0[index];
            $value
        })
    };
}

#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
pub(super) fn activate<S: Simd, const N: usize>(
    activation: Activation,
    block: Block<S, N>,
) -> Block<S, N> {
    match activation {
        Activation::Identity => block,
        Activation::Relu | Activation::Clamp(..) => {
            let (low, high) = bounds(activation).unwrap_or_default();
            map!(block, z => between(z, low, high))
        }
        Activation::LeakyRelu(slope) => map!(block, z => z.simd_gt(0.0).select(z, z * slope)),
        Activation::Silu => map!(block, z => z / sigmoid_divisor(z)),
        Activation::Gelu => map!(block, z => z * normal(z).0),
        Activation::GeluTanh => {
            map!(block, z => z / sigmoid_divisor(z * (z * z).mul_add(CUBIC, LINEAR)))
        }
    }
}

#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
pub(super) fn slope<S: Simd, const N: usize>(
    activation: Activation,
    block: Block<S, N>,
) -> Block<S, N> {
    let one = Vector::splat(block.simd(), 1.0);
    match activation {
        Activation::Identity => Block([one; N]),
        Activation::Relu | Activation::Clamp(..) => {
            let (low, high) = bounds(activation).unwrap_or_default();
            map!(block, z => step(z, low, high))
        }
        Activation::LeakyRelu(slope) => map!(block, z => z.simd_gt(0.0).select(one, one * slope)),
        Activation::Silu => map!(block, z => {
            let s = sigmoid_divisor(z).recip();
            s * z.mul_add(one - s, 1.0)
        }),
        Activation::Gelu => map!(block, z => {
            let (distribution, density) = normal(z);
            z.mul_add(density, distribution)
        }),
        Activation::GeluTanh => map!(block, z => {
            // The slope is flat long before z³ overflows.
            let z = between(z, -100.0, 100.0);
            let s = sigmoid_divisor(z * (z * z).mul_add(CUBIC, LINEAR)).recip();
            s * (z * (one - s)).mul_add((z * z).mul_add(3.0 * CUBIC, LINEAR), 1.0)
        }),
    }
}
