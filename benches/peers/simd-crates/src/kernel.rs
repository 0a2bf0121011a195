//! The kernel, written once over the few operations that it needs of a SIMD crate.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

/// Loads and stores move two vectors, which is what one vector of f16 holds.
pub trait Ops: Copy {
    type Vector: Copy;
    fn lanes(self) -> usize;
    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    fn sum(self, a: Self::Vector) -> f32;
    fn load(self, from: &[f32]) -> [Self::Vector; 2];
    fn store(self, pair: [Self::Vector; 2], to: &mut [f32]);
    /// `None` where the crate has no conversion, which leaves it to `half`.
    fn widen(self, _from: &[f16]) -> Option<[Self::Vector; 2]> {
        None
    }
    fn narrow(self, _pair: [Self::Vector; 2], _to: &mut [f16]) -> Option<()> {
        None
    }
}

#[inline(always)]
fn load<O: Ops, T: Pod>(ops: O, from: &[T]) -> [O::Vector; 2] {
    if size_of::<T>() == 4 {
        return ops.load(cast_slice(from));
    }
    if let Some(pair) = ops.widen(cast_slice(from)) {
        return pair;
    }
    let wide = &mut [0.0; 32][..from.len()];
    cast_slice::<T, f16>(from).convert_to_f32_slice(wide);
    ops.load(wide)
}

#[inline(always)]
fn store<O: Ops, T: Pod>(ops: O, pair: [O::Vector; 2], to: &mut [T]) {
    if size_of::<T>() == 4 {
        ops.store(pair, cast_slice_mut(to));
    } else if ops.narrow(pair, cast_slice_mut(to)).is_none() {
        let wide = &mut [0.0; 32][..to.len()];
        ops.store(pair, wide);
        cast_slice_mut::<T, f16>(to).convert_from_f32_slice(wide);
    }
}

/// One plane's input, pivot and output. Its length is a multiple of 64.
pub struct Plane<'a, T>(pub &'a [T], pub f32, pub &'a mut [T]);

/// Sums the distances from the pivot and their squares, then normalizes.
#[inline(always)]
pub fn normalize<O: Ops, T: Pod>(ops: O, Plane(input, pivot, output): Plane<T>) {
    let (step, shift) = (2 * ops.lanes(), ops.splat(-pivot));
    let (mut sums, mut squares) = ([ops.splat(0.0); 4], [ops.splat(0.0); 4]);
    for chunk in input.chunks_exact(2 * step) {
        let ([a, b], [c, d]) = (load(ops, &chunk[..step]), load(ops, &chunk[step..]));
        for (index, value) in [a, b, c, d].into_iter().enumerate() {
            let distance = ops.add(value, shift);
            sums[index] = ops.add(sums[index], distance);
            squares[index] = ops.mul_add(distance, distance, squares[index]);
        }
    }
    let (mut offset, mut square) = (0.0, 0.0);
    for index in 0..4 {
        offset += ops.sum(sums[index]) / input.len() as f32;
        square += ops.sum(squares[index]) / input.len() as f32;
    }
    let rstd = (square - offset * offset + 1e-5).sqrt().recip();
    let (scale, bias) = (ops.splat(rstd), ops.splat(-offset * rstd));
    for (from, to) in input.chunks_exact(step).zip(output.chunks_exact_mut(step)) {
        let mut pair = load(ops, from);
        for value in &mut pair {
            *value = ops.mul_add(ops.add(*value, shift), scale, bias);
        }
        store(ops, pair, to);
    }
}
