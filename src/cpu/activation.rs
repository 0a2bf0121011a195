//! Activations and their derivatives, on vectors.

use fearless_simd::prelude::*;
use fearless_simd::u32x16;

use super::vector::{LANES, Vector};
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

/// `exp(x)` for `x <= 0`, to about 3e-7 of the result, and 0 below -80.
#[inline(always)]
fn exp_of_negative<S: Simd>(x: Vector<S>) -> Vector<S> {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let rest = (shifted - ROUNDER).mul_add(-std::f32::consts::LN_2, x);
    let series = polynomial(rest, [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    let power = shifted.bitcast::<u32x16<S>>() << 23u32;
    x.simd_ge(-80.0)
        .select((series.bitcast::<u32x16<S>>() + power).bitcast(), Vector::splat(x.simd, 0.0))
}

#[inline(always)]
fn sigmoid<S: Simd>(z: Vector<S>) -> Vector<S> {
    let small = exp_of_negative(-z.abs());
    z.simd_ge(0.0).select(Vector::splat(z.simd, 1.0), small) / (small + 1.0)
}

/// The normal distribution function and density. The first is Abramowitz and Stegun 26.2.17, which
/// is off by at most 7.5e-8.
#[inline(always)]
fn normal<S: Simd>(z: Vector<S>) -> (Vector<S>, Vector<S>) {
    let density = exp_of_negative(z * z * -0.5) * 0.398_942_3;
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

#[inline(always)]
fn activate<S: Simd>(activation: Activation, z: Vector<S>) -> Vector<S> {
    match activation {
        Activation::Identity => z,
        Activation::Relu => z.simd_lt(0.0).select(Vector::splat(z.simd, 0.0), z),
        Activation::LeakyRelu(slope) => z.simd_gt(0.0).select(z, z * slope),
        Activation::Clamp(low, high) => between(z, low, high),
        Activation::Silu => z * sigmoid(z),
        Activation::Gelu => z * normal(z).0,
        Activation::GeluTanh => z * sigmoid(z * (z * z).mul_add(CUBIC, LINEAR)),
    }
}

#[inline(always)]
fn slope<S: Simd>(activation: Activation, z: Vector<S>) -> Vector<S> {
    let (zero, one) = (Vector::splat(z.simd, 0.0), Vector::splat(z.simd, 1.0));
    match activation {
        Activation::Identity => one,
        Activation::Relu => z.simd_gt(0.0).select(one, zero),
        Activation::LeakyRelu(slope) => z.simd_gt(0.0).select(one, Vector::splat(z.simd, slope)),
        Activation::Clamp(low, high) => (z.simd_gt(low) & z.simd_lt(high)).select(one, zero),
        Activation::Silu => {
            let s = sigmoid(z);
            s * z.mul_add(one - s, 1.0)
        }
        Activation::Gelu => {
            let (distribution, density) = normal(z);
            z.mul_add(density, distribution)
        }
        Activation::GeluTanh => {
            // The slope is flat long before z³ overflows.
            let z = between(z, -100.0, 100.0);
            let s = sigmoid(z * (z * z).mul_add(CUBIC, LINEAR));
            s * (z * (one - s)).mul_add((z * z).mul_add(3.0 * CUBIC, LINEAR), 1.0)
        }
    }
}

/// Replaces each value by its activation or by the activation's slope.
///
/// Working on a small block keeps this code out of every kernel that needs it, which would multiply
/// the time that the crate takes to compile.
#[inline(never)]
pub(super) fn activate_block<S: Simd>(
    simd: S,
    activation: Activation,
    slopes: bool,
    block: &mut [[f32; LANES]],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            for values in block {
                let z = Vector::load_array(simd, *values);
                if slopes { slope(activation, z) } else { activate(activation, z) }
                    .store_array(values);
            }
        },
    );
}
