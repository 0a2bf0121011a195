//! Turns an operand's strides into the few operations that a kernel needs to find its elements.
//!
//! A kernel knows where it is by three coordinates: sample, row and column. Each axis of an operand
//! becomes a term of one coordinate, so that what is the same along an invocation's way is computed
//! once, and a division appears only where an axis begins inside a coordinate.

use super::kernel::Spread;
use crate::view::{Axis, joined};

/// Indices into a `Site` in the shaders.
pub(super) const VECTOR: u8 = 0;
pub(super) const SAMPLE: u8 = 1;
pub(super) const ROW: u8 = 2;
pub(super) const COLUMN: u8 = 3;

/// How a kernel sees its piece: as a dense array that starts at element `first` of the tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frame {
    pub first: usize,
    pub samples: usize,
    pub rows: usize,
    pub length: usize,
}

/// `((coordinate + start) / divisor + first) % size * stride`, where `size` is 0 if it never wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Term {
    pub coordinate: u8,
    pub start: usize,
    pub divisor: usize,
    pub first: usize,
    pub size: usize,
    pub stride: usize,
}

/// An element's address is `base` plus the terms.
#[derive(Clone, Debug, Default)]
pub(super) struct Addressing {
    pub base: usize,
    pub terms: Vec<Term>,
}

impl Frame {
    /// One row.
    pub fn flat(length: usize) -> Self {
        Self { first: 0, samples: 1, rows: 1, length }
    }

    /// `axes` run from the innermost, and a stride of 0 broadcasts.
    pub fn addressing(self, axes: impl IntoIterator<Item = Axis>) -> Addressing {
        let extents = [self.length, self.rows, self.samples];
        // The piece may be any part of the outermost coordinate that moves, but is all of the others.
        let top = extents.iter().rposition(|&extent| extent > 1).unwrap_or(0);
        let units = [1, self.length, self.length * self.rows];
        let mut addressing = Addressing::default();
        let mut place = 1;
        for Axis { size, stride } in joined(axes) {
            let places = place..place * size;
            place = places.end;
            for level in (0..=top).filter(|_| stride != 0) {
                let low = places.start.max(units[level]);
                let high = if level == top { places.end } else { places.end.min(units[level + 1]) };
                if low < high {
                    let part = Axis { size: high / low, stride: stride * (low / places.start) };
                    let at = self.first / units[level];
                    addressing.add(
                        COLUMN - level as u8,
                        at..at + extents[level],
                        low / units[level],
                        part,
                    );
                }
            }
        }
        addressing
    }
}

impl Addressing {
    /// Adds an axis that takes a step for every `divisor` of a coordinate, which has these values.
    fn add(&mut self, coordinate: u8, values: std::ops::Range<usize>, divisor: usize, axis: Axis) {
        let (start, first) = (values.start % divisor, values.start / divisor % axis.size);
        let steps = (start + values.len() - 1) / divisor;
        let wraps = first + steps >= axis.size;
        if !wraps {
            self.base += first * axis.stride;
        }
        if steps > 0 {
            // A divisor past the piece need not fit 32 bits, and a smaller one steps at the same place.
            let excess = divisor.saturating_sub(values.len());
            let (first, size) = if wraps { (first, axis.size) } else { (0, 0) };
            let (start, divisor) = (start - excess, divisor - excess);
            self.terms.push(Term { coordinate, start, divisor, first, size, stride: axis.stride });
        }
    }

    /// How the elements lie across a vector of `lanes`, which starts at any column if `ragged`.
    pub fn spread(&self, lanes: usize, ragged: bool) -> Spread {
        let crosses = |term: &&Term| {
            let is_aligned = term.divisor.is_multiple_of(lanes) && term.start.is_multiple_of(lanes);
            term.coordinate == COLUMN && (ragged || !is_aligned)
        };
        let mut crossing = self.terms.iter().filter(crosses);
        let Some(inner) = crossing.next() else { return Spread::Splat };
        let others = self.terms.iter().filter(|&term| term != inner);
        let offsets = others.fold(self.base, |all, term| all | term.stride);
        let is_contiguous = !ragged
            && lanes.is_power_of_two()
            && crossing.next().is_none()
            && (inner.divisor, inner.stride) == (1, 1)
            && (inner.first | inner.size).is_multiple_of(lanes)
            && offsets.is_multiple_of(lanes.min(4));
        if is_contiguous { Spread::Contiguous } else { Spread::Gather }
    }

    /// Whether the address changes when `coordinate` grows by `step`.
    pub fn varies(&self, coordinate: u8, step: usize) -> bool {
        let repeats = |term: &Term| term.size > 0 && step.is_multiple_of(term.divisor * term.size);
        self.terms.iter().any(|term| term.coordinate == coordinate && !repeats(term))
    }
}
