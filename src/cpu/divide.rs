//! Halves a region again and again, on rayon where it is large.
//!
//! Halves that would add to the same sums each get their own, which are joined afterwards. So long sums
//! are pairwise. Where that happens depends only on the shape, so the bits do not depend on the threads.
#![expect(
    unsafe_code,
    reason = "the regions of a strided array interleave, so no slice can part them"
)]

use fearless_simd::Level;

use super::array::Array;
use super::buffer::Buffer;
use super::region::Region;
use super::threads::Threads;
use super::tile::Tile;
use super::transfer::{Transfer, transfer};
use super::vector::LANES;
use crate::Operand;
use crate::geometry::PerDim;

/// Names the two sums for each set: of gradients, or in a forward pass of distances.
pub(super) const SET_SUMS: Operand = Operand::GradientSums;

/// The sums that a pass can add to.
pub(super) const SUMMED: [Operand; 4] =
    [SET_SUMS, Operand::GradBias, Operand::GradScale, Operand::GradBroadcastAddend];

/// An array for each of [`SUMMED`] that is wanted.
pub(super) type Sums<'a> = [Option<Array<'a>>; SUMMED.len()];

/// Sums of no more terms are never kept apart, which would take memory and time like a tensor's.
const FEW_TERMS: usize = 8;
/// Sums of more terms always are.
const MANY_TERMS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Division<'a> {
    pub level: Level,
    /// The most steps along each dim in a part.
    pub part: &'a PerDim,
    /// Regions of at most this many elements stay on one thread.
    pub serial_len: usize,
    pub visit: &'a dyn Fn(&Region, &Sums, Threads),
}

struct SentWork<F>(F);

// SAFETY: `Division::run` sends only work that keeps to its own region.
unsafe impl<F> Send for SentWork<F> {}

impl<F: FnOnce(Threads)> SentWork<F> {
    fn run(self, threads: Threads) {
        self.0(threads);
    }
}

impl Division<'_> {
    /// Visits each part of a region.
    ///
    /// # Safety
    /// `visit` may run on several threads. Apart from the sums that it is given, it must write only
    /// what belongs to its part alone, and must read nothing that another part writes.
    pub unsafe fn run(self, region: &Region, sums: &Sums, threads: Threads) {
        let Some(dim) = (0..region.rank).find(|&dim| region.size[dim] > self.part[dim]) else {
            return (self.visit)(region, sums, threads);
        };
        let parts = region.size[dim].div_ceil(self.part[dim]);
        let [left, right] = region.split(dim, parts.div_ceil(2) * self.part[dim]);
        // SAFETY: the halves do not overlap, and they run at the same time only if no sums do either.
        let run = |half: &Region, sums: &Sums, threads| unsafe { self.run(half, sums, threads) };
        let is_large = region.len() > self.serial_len;
        let both = |of_right: &Sums, at_once: bool| {
            if at_once && !threads.would_idle(parts) {
                let first = SentWork(|threads| run(&left, sums, threads));
                let second = SentWork(|threads| run(&right, of_right, threads));
                threads.join(move |threads| first.run(threads), move |threads| second.run(threads));
            } else {
                run(&left, sums, threads);
                run(&right, of_right, threads);
            }
        };

        let common = sums.map(|array| array.filter(|array| array.strides[dim] == 0));
        if common.iter().all(Option::is_none) {
            return both(sums, is_large);
        }
        let most_terms = if is_large { FEW_TERMS } else { MANY_TERMS };
        let has_many_terms =
            |array: &Array| region.len() > region.len_of(array.strides) * most_terms;
        let apart = common.map(|array| Some(OwnSums::new(array.filter(has_many_terms)?, &right)));
        let own = |index: usize| apart[index].as_ref().map(|own| own.array(&right));
        let are_all_apart = common.iter().flatten().all(has_many_terms);
        both(&std::array::from_fn(|index| own(index).or(sums[index])), is_large && are_all_apart);
        apart.iter().flatten().for_each(|own| own.add_to_whole(self.level, &right));
    }
}

/// A region's share of some sums.
struct OwnSums<'a> {
    whole: Array<'a>,
    buffer: Buffer,
    strides: PerDim,
    vectors: usize,
}

impl<'a> OwnSums<'a> {
    fn new(whole: Array<'a>, region: &Region) -> Self {
        let (strides, len) = region.dense((0..region.rank).filter(|&dim| whole.strides[dim] != 0));
        let vectors = len.div_ceil(LANES);
        Self {
            whole,
            buffer: Buffer::zeroed(usize::from(whole.fields) * vectors),
            strides,
            vectors,
        }
    }

    fn array(&self, region: &Region) -> Array<'_> {
        let shape = [self.whole.fields.into(), self.vectors];
        Array::local(self.buffer.lines(), shape, region, &self.strides)
    }

    fn add_to_whole(&self, level: Level, region: &Region) {
        let tile = Tile::flat(region, (0..region.rank).filter(|&dim| self.strides[dim] != 0));
        transfer(level, Transfer::Add, &self.whole, &tile, [0, 0, 1], self.buffer.lines());
    }
}
