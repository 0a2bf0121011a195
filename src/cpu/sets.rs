//! What is known of a cluster's sets, with an array for each field, so that a vector serves 16 sets.

use std::sync::atomic::{AtomicUsize, Ordering};

use fearless_simd::prelude::*;
use fearless_simd::{Level, u32x16};

use super::array::Array;
use super::buffer::{Buffer, Line};
use super::region::Region;
use super::tile::Tile;
use super::transfer::{Transfer, transfer};
use super::vector::{LANES, Vector, dispatch};
use crate::Running;
use crate::geometry::PerDim;
use crate::layer::Measure;
use crate::moments::LEAST_VARIANCE;
use crate::problem::Problem;

#[derive(Clone, Copy)]
pub(super) enum Field {
    // Kernels read these. The normalized value is `(x - centre) * rstd + shift`.
    Centre,
    Rstd,
    Shift,
    /// The mean of the scaled gradient.
    MeanGradient,
    /// The mean of that times the normalized value.
    MeanProjection,

    // The words of a `Moments`.
    Count,
    Pivot,
    Offset,
    M2,

    // The words of a `GradientSums`. Kernels also sum distances and their squares here.
    SummedCount,
    Sum,
    SecondSum,
    Unused,

    /// One over the count.
    Share,
    /// The sum of distances that `recentre` last saw.
    LastSum,
    RunningMean,
    RunningVar,
}

const FIELDS: usize = Field::RunningVar as usize + 1;

/// Below this, squares may have underflowed, and say nothing of the pivot.
const LEAST_SQUARES: f32 = 1e-30;

pub(super) struct Sets<'a> {
    level: Level,
    problem: &'a Problem,
    pub region: &'a Region,
    dims: &'a [usize],
    /// Of each set's own elements.
    count: u32,
    /// The pixels that tiles have found not to be transparent.
    pub visible: AtomicUsize,
    strides: PerDim,
    /// In each field.
    vectors: usize,
    buffer: Buffer,
}

/// Sixteen sets.
#[derive(Clone, Copy)]
struct Lanes<'a, S> {
    simd: S,
    lines: &'a [Line],
    stride: usize,
}

impl<S: Simd> Lanes<'_, S> {
    #[inline(always)]
    fn get(self, field: Field) -> Vector<S> {
        Vector::load_array(self.simd, self.lines[field as usize * self.stride].0.get())
    }

    #[inline(always)]
    fn set(self, field: Field, value: Vector<S>) {
        self.lines[field as usize * self.stride].0.set(*value.as_array());
    }

    #[inline(always)]
    fn count(self) -> Vector<S> {
        self.get(Field::Count).bitcast::<u32x16<S>>().to_float()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<S> {
        Vector::splat(self.simd, value)
    }
}

macro_rules! for_lanes {
    ($sets:expr, $lanes:ident => $body:block) => {
        dispatch!($sets.level, simd => {
            let (lines, stride) = ($sets.buffer.lines(), $sets.vectors);
            for index in 0..stride {
                let $lanes = Lanes { simd, lines: &lines[index..], stride };
                $body
            }
        })
    };
}

/// What the sums around the pivots have shown.
#[derive(Clone, Copy, Default)]
pub(super) struct Recentred {
    pub has_moved: bool,
    pub has_overflowed: bool,
}

impl<'a> Sets<'a> {
    /// The sets differ along `dims`, from the outermost. Centres and sums start at 0.
    #[inline]
    pub fn new(
        level: Level,
        problem: &'a Problem,
        region: &'a Region,
        dims: &'a [usize],
        count: u32,
    ) -> Self {
        let (strides, len) = region.dense(dims.iter().copied());
        let vectors = len.div_ceil(LANES);
        let sets = Self {
            level,
            problem,
            region,
            dims,
            count,
            visible: AtomicUsize::new(0),
            strides,
            vectors,
            buffer: Buffer::new(FIELDS * vectors),
        };
        let share = (count as f32).recip();
        for_lanes!(sets, lanes => {
            for field in [Field::Centre, Field::Offset, Field::Sum, Field::SecondSum] {
                lanes.set(field, lanes.splat(0.0));
            }
            lanes.set(Field::Count, lanes.splat(f32::from_bits(count)));
            lanes.set(Field::Share, lanes.splat(share));
        });
        sets
    }

    #[inline]
    fn lines(&self, first: Field, fields: usize) -> &[Line] {
        &self.buffer.lines()[first as usize * self.vectors..][..fields * self.vectors]
    }

    #[inline]
    pub fn array(&self, first: Field, fields: usize) -> Array<'_> {
        Array::local(self.lines(first, fields), [fields, self.vectors], self.region, &self.strides)
    }

    /// Reads or writes an array that has a value or a record for each set.
    pub fn transfer(&self, how: Transfer, first: Field, array: &Array) {
        let tile = Tile::flat(self.region, self.dims.iter().copied());
        transfer(self.level, how, array, &tile, [0, 0, 1], self.lines(first, array.fields.into()));
    }

    /// How many elements of each set were visible, since this was last asked.
    pub fn take_visible(&self) -> usize {
        self.visible.swap(0, Ordering::Relaxed) * self.problem.geometry.size.group
    }

    pub fn recount(&self, count: u32) {
        for_lanes!(self, lanes => {
            lanes.set(Field::Count, lanes.splat(f32::from_bits(count)));
        });
        self.share_by_count();
    }

    /// Takes the counts of records that were read.
    pub fn share_by_count(&self) {
        for_lanes!(self, lanes => {
            lanes.set(Field::Share, lanes.splat(1.0) / lanes.count());
        });
    }

    pub fn clear_sums(&self) {
        for_lanes!(self, lanes => {
            lanes.set(Field::Sum, lanes.splat(0.0));
            lanes.set(Field::SecondSum, lanes.splat(0.0));
        });
    }

    /// Moves each centre to the mean of a sample of `count` elements.
    pub fn centre_on_sample(&self, count: usize) {
        for_lanes!(self, lanes => {
            let mean = lanes.get(Field::Sum) / count as f32;
            lanes.set(Field::Centre, mean.is_finite().select(mean, lanes.splat(0.0)));
        });
    }

    /// Moves a centre to the mean if subtracting the mean's share would cancel more than one bit of the
    /// sum of squares. The others stay, so that no set's bits depend on its neighbours.
    pub fn recentre(&self) -> Recentred {
        let mut found = Recentred::default();
        for_lanes!(self, lanes => {
            let (centre, sum, squares) =
                (lanes.get(Field::Centre), lanes.get(Field::Sum), lanes.get(Field::SecondSum));
            let offset = sum * lanes.get(Field::Share);
            let is_poor = (sum * offset).simd_gt(squares * 0.5)
                | squares.simd_lt(LEAST_SQUARES)
                | squares.simd_eq(f32::INFINITY);
            let mean = centre + offset;
            let moves = is_poor & mean.is_finite() & !mean.simd_eq(centre);
            lanes.set(Field::LastSum, sum);
            if (moves | sum.is_infinite()).any_true() {
                lanes.set(Field::Centre, moves.select(mean, centre));
                found.has_moved |= moves.any_true();
                found.has_overflowed |= sum.is_infinite().any_true();
            }
        });
        found
    }

    /// Moves the centres whose sums overflowed, now that they were summed again with this weight.
    pub fn recentre_overflowed(&self, weight: f32) {
        for_lanes!(self, lanes => {
            let centre = lanes.get(Field::Centre);
            let mean = centre + lanes.get(Field::Sum) * (lanes.get(Field::Share) / weight);
            let moves = lanes.get(Field::LastSum).is_infinite() & mean.is_finite();
            lanes.set(Field::Centre, moves.select(mean, centre));
        });
    }

    /// Turns the sums into the fields of [`Moments`](crate::Moments).
    pub fn close_moments(&self) {
        let centred = self.problem.centred();
        for_lanes!(self, lanes => {
            let (centre, share) = (lanes.get(Field::Centre), lanes.get(Field::Share));
            let has_mean = share.simd_lt(if centred { f32::INFINITY } else { 0.0 });
            let sum = has_mean.select(lanes.get(Field::Sum), lanes.splat(0.0));
            let offset = has_mean.select(sum * share, sum);
            let pivot = centre + offset;
            lanes.set(Field::Pivot, pivot);
            lanes.set(Field::Offset, (centre - pivot) + offset);
            let m2 = (-sum).mul_add(offset, lanes.get(Field::SecondSum));
            // Only a constant set has no spread at all.
            let least = m2.simd_gt(0.0).select(lanes.splat(f32::MIN_POSITIVE), lanes.splat(0.0));
            lanes.set(Field::M2, m2.simd_lt(f32::MIN_POSITIVE).select(least, m2));
        });
    }

    /// Gives some spread to the sets whose squares all underflowed, now that they were magnified.
    pub fn mark_lost_spread(&self) {
        for_lanes!(self, lanes => {
            let m2 = lanes.get(Field::M2);
            let is_lost = m2.simd_eq(0.0) & lanes.get(Field::SecondSum).simd_gt(0.0);
            lanes.set(Field::M2, is_lost.select(lanes.splat(f32::MIN_POSITIVE), m2));
        });
    }

    /// Derives what kernels read from the moments. Neither a variance out of range nor an empty set, unless
    /// it is a transparent image, may give a plausible result.
    pub fn close_statistics(&self) {
        let problem = self.problem;
        let (eps, measure, frozen) = (problem.layer.eps, problem.measure(), problem.frozen());
        let may_be_invisible = problem.has_transparency();
        let least_square = if problem.has_tiny_eps() { f32::from_bits(1) } else { eps * eps };
        for_lanes!(self, lanes => {
            let (m2, share, zero) = (lanes.get(Field::M2), lanes.get(Field::Share), lanes.splat(0.0));
            let nan = lanes.splat(f32::NAN);
            let divisor = if measure == Measure::Length {
                let is_known = m2.simd_ge(LEAST_VARIANCE) & m2.simd_lt(f32::INFINITY);
                let is_clamped = m2.simd_lt(least_square);
                // A clamped length does not depend on the input.
                lanes.set(Field::Share, is_clamped.select(zero, lanes.splat(1.0)));
                let length = is_clamped.select(lanes.splat(eps), is_known.select(m2.sqrt(), nan));
                share.is_finite().select(length, nan)
            } else {
                let variance = m2.mul_add(share, eps);
                let is_exact = m2.simd_eq(0.0) & variance.simd_gt(0.0);
                let least = if frozen { f32::NEG_INFINITY } else { LEAST_VARIANCE };
                let is_known = variance.simd_lt(f32::INFINITY) & (variance.simd_ge(least) | is_exact);
                is_known.select(variance.sqrt(), nan)
            };
            let mut rstd = lanes.splat(1.0) / divisor;
            if may_be_invisible {
                rstd = share.is_finite().select(rstd, zero);
            }
            lanes.set(Field::Rstd, rstd);
            if measure == Measure::Deviation {
                let offset = lanes.get(Field::Offset);
                lanes.set(Field::Centre, lanes.get(Field::Pivot));
                lanes.set(Field::Shift, offset.simd_eq(0.0).select(zero, -offset * rstd));
            } else {
                lanes.set(Field::Centre, zero);
                lanes.set(Field::Shift, zero);
            }
        });
    }

    /// Sets with fewer than two elements keep theirs.
    pub fn update_running(&self, running: Running) {
        for_lanes!(self, lanes => {
            let count = lanes.count();
            let mean = lanes.get(Field::Pivot) + lanes.get(Field::Offset);
            let var = lanes.get(Field::M2) / (count - f32::from(running.unbiased));
            for (field, new) in [(Field::RunningMean, mean), (Field::RunningVar, var)] {
                let old = lanes.get(field);
                let blend = new.mul_add(running.weight, old * (1.0 - running.weight));
                lanes.set(field, count.simd_gt(1.0).select(blend, old));
            }
        });
    }

    /// Completes the records of the gradients' sums.
    pub fn close_gradient_sums(&self) {
        let (centred, count) = (self.problem.centred(), self.count);
        for_lanes!(self, lanes => {
            lanes.set(Field::SummedCount, lanes.splat(f32::from_bits(count)));
            lanes.set(Field::Unused, lanes.splat(0.0));
            if !centred {
                lanes.set(Field::Sum, lanes.splat(0.0));
            }
        });
    }

    /// Turns the sums of the gradients into their means.
    pub fn close_gradients(&self) {
        let centred = self.problem.centred();
        for_lanes!(self, lanes => {
            let share = lanes.get(Field::Share);
            let mean = if centred { lanes.get(Field::Sum) * share } else { lanes.splat(0.0) };
            lanes.set(Field::MeanGradient, mean);
            lanes.set(Field::MeanProjection, lanes.get(Field::SecondSum) * share);
        });
    }
}
