//! The formula, forward and backward. `shaders/parts/backward.wesl` derives the gradients.

use fearless_simd::prelude::*;

use super::activation::{activate, between, bounds, slope, step};
use super::alpha::ALPHA;
use super::block::Term::{self, Product, Value};
use super::block::{Block, each};
use super::divide::SET_SUMS;
use super::place::Place;
use super::variant::Variant;
use super::walk::Kernel;
use crate::Operand::{
    self, Addend, Bias, BroadcastAddend, GradAddend, GradBias, GradBroadcastAddend, GradInput,
    GradOutput, GradResidual, GradScale, GradSum, Input, Output, Residual, Scale, Statistics, Sum,
};
use crate::{Activation, Layer};

/// The input with its addends.
#[inline(always)]
fn summed<S: Simd, V: Variant, const N: usize>(place: Place<S, V, N>) -> Block<S, N> {
    let mut sum = place.tensor(Input);
    if V::IS_GENERAL && place.has(Addend) {
        sum = sum + place.tensor(Addend);
    }
    if V::IS_GENERAL && place.has(BroadcastAddend) {
        sum = sum + place.parameter(BroadcastAddend);
    }
    sum
}

#[inline(always)]
fn normalized<S: Simd, V: Variant, const N: usize>(
    place: Place<S, V, N>,
    sum: Block<S, N>,
) -> Block<S, N> {
    let [pivot, rstd, shift] = place.statistics(0);
    (sum - pivot).mul_add(rstd, shift)
}

/// Sums the distances from each set's pivot, and their squares.
#[derive(Clone, Copy)]
pub(super) struct Distances {
    /// A power of two that brings sums back into range.
    pub weight: f32,
}

impl Kernel<2> for Distances {
    const SUMS: [(Operand, usize); 2] = [(SET_SUMS, 0), (SET_SUMS, 1)];
    const READS: &[(Operand, u8)] = &[(Input, 1), (Statistics, 1)];

    fn is_plain(self) -> bool {
        self.weight == 1.0
    }

    #[inline(always)]
    fn at<S: Simd, V: Variant, const N: usize>(self, place: Place<S, V, N>) -> [Term<S, N>; 2] {
        let [centre] = place.statistics(0);
        let mut distance = summed(place) - centre;
        if V::IS_GENERAL {
            distance = distance * Block::splat(place.simd, self.weight);
        }
        if V::IS_GENERAL && place.has(ALPHA) {
            let (alpha, zero) = (place.tensor(ALPHA), Block::<S, N>::splat(place.simd, 0.0));
            distance = each!(place.simd, index => alpha.0[index].simd_eq(0.0).select(zero.0[index], distance.0[index]));
        }
        [Value(distance), Product(distance, distance)]
    }
}

/// What follows the normalized value.
#[derive(Clone, Copy)]
pub(super) struct Epilogue {
    scale_offset: f32,
    activation: Activation,
    bounds: Option<(f32, f32)>,
}

impl Epilogue {
    pub fn new(&Layer { scale_offset, activation, .. }: &Layer) -> Self {
        Self { scale_offset, activation, bounds: bounds(activation) }
    }

    fn is_plain(self) -> bool {
        self.scale_offset == 0.0
            && (self.activation == Activation::Identity || self.bounds.is_some())
    }

    #[inline(always)]
    fn scale<S: Simd, V: Variant, const N: usize>(self, place: Place<S, V, N>) -> Block<S, N> {
        let scale = place.parameter(Scale);
        if V::IS_GENERAL { scale + Block::splat(place.simd, self.scale_offset) } else { scale }
    }

    #[inline(always)]
    fn before_activation<S: Simd, V: Variant, const N: usize>(
        place: Place<S, V, N>,
        normalized: Block<S, N>,
        scale: Block<S, N>,
    ) -> Block<S, N> {
        let z = normalized.mul_add(scale, place.parameter(Bias));
        if V::IS_GENERAL && place.has(Residual) { z + place.tensor(Residual) } else { z }
    }

    /// The normalized value, the scale, and the gradient before the activation.
    #[inline(always)]
    fn backward<S: Simd, V: Variant, const N: usize>(
        self,
        place: Place<S, V, N>,
    ) -> [Block<S, N>; 3] {
        let (normalized, scale) = (normalized(place, summed(place)), self.scale(place));
        let mut gradient = place.tensor(GradOutput);
        if self.activation != Activation::Identity {
            let (z, (low, high)) = (
                Self::before_activation(place, normalized, scale),
                self.bounds.unwrap_or_default(),
            );
            gradient = gradient
                * if V::IS_GENERAL {
                    slope(self.activation, z)
                } else {
                    each!(place.simd, index => step(z.0[index], low, high))
                };
        }
        [normalized, scale, gradient]
    }
}

/// Writes the output and the sum.
#[derive(Clone, Copy)]
pub(super) struct Forward(pub Epilogue);

impl Kernel<0> for Forward {
    const SUMS: [(Operand, usize); 0] = [];
    const READS: &[(Operand, u8)] = &[(Input, 1), (Statistics, 3), (Scale, 1), (Bias, 1)];
    const RESULT: Option<Operand> = Some(Output);

    fn is_plain(self) -> bool {
        self.0.is_plain()
    }

    #[inline(always)]
    fn at<S: Simd, V: Variant, const N: usize>(self, place: Place<S, V, N>) -> [Term<S, N>; 0] {
        let sum = summed(place);
        let z = Epilogue::before_activation(place, normalized(place, sum), self.0.scale(place));
        let output = if V::IS_GENERAL {
            activate(self.0.activation, z)
        } else if let Some((low, high)) = self.0.bounds {
            each!(place.simd, index => between(z.0[index], low, high))
        } else {
            z
        };
        if V::IS_GENERAL && place.has(Sum) {
            let is_computed = place.has(Addend) || place.has(BroadcastAddend);
            place.store(Sum, if is_computed { sum } else { sum.quiet() });
        }
        place.store(Output, output);
        []
    }
}

/// Sums the scaled gradient for each set, and the gradient for each parameter. Each is summed again
/// times the normalized value.
#[derive(Clone, Copy)]
pub(super) struct GradientTerms(pub Epilogue);

impl Kernel<4> for GradientTerms {
    const SUMS: [(Operand, usize); 4] =
        [(SET_SUMS, 0), (SET_SUMS, 1), (GradBias, 0), (GradScale, 0)];
    const READS: &[(Operand, u8)] =
        &[(Input, 1), (Statistics, 3), (Scale, 1), (Bias, 1), (GradOutput, 1)];

    fn is_plain(self) -> bool {
        self.0.is_plain()
    }

    #[inline(always)]
    fn at<S: Simd, V: Variant, const N: usize>(self, place: Place<S, V, N>) -> [Term<S, N>; 4] {
        let [normalized, scale, gradient] = self.0.backward(place);
        let projected = gradient * normalized;
        [Product(gradient, scale), Product(projected, scale), Value(gradient), Value(projected)]
    }
}

/// Writes the gradients of the tensors, and sums that of the broadcast addend.
#[derive(Clone, Copy)]
pub(super) struct Backward {
    pub epilogue: Epilogue,
    /// Whether the statistics depend on the input.
    pub through_statistics: bool,
}

impl Kernel<1> for Backward {
    const SUMS: [(Operand, usize); 1] = [(GradBroadcastAddend, 0)];
    const READS: &[(Operand, u8)] =
        &[(Input, 1), (Statistics, 5), (Scale, 1), (Bias, 1), (GradOutput, 1)];
    const RESULT: Option<Operand> = Some(GradInput);

    fn is_plain(self) -> bool {
        self.epilogue.is_plain()
    }

    #[inline(always)]
    fn at<S: Simd, V: Variant, const N: usize>(self, place: Place<S, V, N>) -> [Term<S, N>; 1] {
        let [normalized, scale, gradient] = self.epilogue.backward(place);
        let mut scaled = gradient * scale;
        if self.through_statistics {
            let [mean_gradient, mean_projection] = place.statistics(3);
            scaled = scaled - normalized.mul_add(mean_projection, mean_gradient);
        }
        let [rstd] = place.statistics(1);
        let mut of_input = scaled * rstd;
        if V::IS_GENERAL && place.has(GradSum) {
            of_input = of_input + place.tensor(GradSum);
        }
        if V::IS_GENERAL {
            place.store(GradResidual, gradient.quiet());
            place.store(GradAddend, of_input);
        }
        place.store(GradInput, of_input);
        [Value(of_input)]
    }
}
