//! A span is a range of elements with its coefficients. This is the formula that all passes share.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::activation::activate_block;
use super::parameters::PieceAffine;
use super::segments::{Affine, Segment, Statistics};
use super::vector::{Coefficient, LANES, Place, Vector};
use crate::geometry::Piece;
use crate::problem::Problem;
use crate::{Activation, Element};

/// The tensors that are read. Those that the pass lacks are empty, as is an input in place.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a, T> {
    pub input: &'a [T],
    pub residual: &'a [T],
    pub gradient: &'a [T],
}

/// The output or the input's gradient, and the residual's gradient. Those not wanted are empty.
pub(super) struct Results<'a, T> {
    pub first: &'a mut [T],
    pub second: &'a mut [T],
}

impl<T> Sources<'_, T> {
    #[inline(always)]
    pub fn part(self, range: &Range<usize>) -> Self {
        let [input, residual, gradient] = [self.input, self.residual, self.gradient]
            .map(|all| all.get(range.clone()).unwrap_or_default());
        Self { input, residual, gradient }
    }
}

impl<T> Results<'_, T> {
    #[inline(always)]
    pub fn part(&mut self, range: &Range<usize>) -> Results<'_, T> {
        Results {
            first: self.first.get_mut(range.clone()).unwrap_or_default(),
            second: self.second.get_mut(range.clone()).unwrap_or_default(),
        }
    }
}

/// What a piece is computed with.
#[derive(Clone, Copy)]
pub(super) struct Context<'a, T> {
    pub problem: &'a Problem,
    pub piece: &'a Piece<'a>,
    pub sources: Sources<'a, T>,
    /// From the piece's first set on.
    pub sets: &'a [Statistics],
    pub affine: &'a PieceAffine<'a>,
    /// If the tensor is larger than the cache, how many bytes ahead the next input to fetch lies.
    pub streaming: Option<usize>,
}

/// A range of elements with its coefficients.
#[derive(Clone, Copy)]
pub(super) struct Span<'a, T, A, B> {
    pub sources: Sources<'a, T>,
    pub statistics: Statistics<A>,
    pub affine: Affine<B>,
    pub activation: Activation,
}

impl<T: Element, A: Coefficient, B: Coefficient> Span<'_, T, A, B> {
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn normalized<S: Simd>(&self, simd: S, place: Place, input: &[T]) -> Vector<S> {
        let Statistics { pivot, rstd, shift, .. } = self.statistics;
        (place.load(simd, input) - pivot.at(simd, place))
            .mul_add(rstd.at(simd, place), shift.at(simd, place))
    }

    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub fn scaled<S: Simd>(&self, place: Place, normalized: Vector<S>) -> Vector<S> {
        normalized.mul_add(
            self.affine.scale.at(normalized.simd, place),
            self.affine.bias.at(normalized.simd, place),
        )
    }

    /// Fills a block with the activations of some places, or with their slopes.
    #[inline(always)]
    pub fn activate<S: Simd>(
        &self,
        simd: S,
        input: &[T],
        places: Range<usize>,
        slopes: bool,
        block: &mut Block,
    ) {
        let block = &mut block.0[..places.len()];
        for (index, values) in places.zip(block.iter_mut()) {
            let place = Place::nth(index, input.len());
            let mut z = self.scaled(place, self.normalized(simd, place, input));
            if !self.sources.residual.is_empty() {
                z += place.load(simd, self.sources.residual);
            }
            z.store_array(values);
        }
        activate_block(simd, self.activation, slopes, block);
    }

    /// Visits each place with its gradient before the activation, and its normalized input.
    #[inline(always)]
    pub fn for_gradients<S: Simd>(
        &self,
        simd: S,
        block: &mut Block,
        mut visit: impl FnMut(Place, Vector<S>, Vector<S>),
    ) {
        let Sources { input, gradient, .. } = self.sources;
        let has_slope = self.activation != Activation::Identity;
        for places in blocks(input.len()) {
            if has_slope {
                self.activate(simd, input, places.clone(), true, block);
            }
            for (index, slope) in places.zip(&block.0) {
                let place = Place::nth(index, input.len());
                let mut gradient = place.load(simd, gradient);
                if has_slope {
                    gradient *= Vector::load_array(simd, *slope);
                }
                visit(place, gradient, self.normalized(simd, place, input));
            }
        }
    }
}

/// Vectors on their way through an activation.
#[derive(Default)]
#[repr(align(64))]
pub(super) struct Block(pub [[f32; LANES]; BLOCK]);
const BLOCK: usize = 16;

/// A span's places, a block at a time. The short block comes first, so that the two places that
/// overlap are read together before either is written.
#[inline(always)]
pub(super) fn blocks(len: usize) -> impl Iterator<Item = Range<usize>> {
    let places = len.div_ceil(LANES);
    (0..places.div_ceil(BLOCK))
        .rev()
        .map(move |later| places.saturating_sub((later + 1) * BLOCK)..places - later * BLOCK)
}

impl<T: Element> Results<'_, T> {
    #[inline(always)]
    pub fn zero_padding(&mut self, segment: &Segment) {
        if segment.valid.end < segment.end {
            let padding = self.part(&(segment.valid.end..segment.end));
            padding.first.fill(T::zeroed());
            padding.second.fill(T::zeroed());
        }
    }
}
