//! Finds the moments of a cluster's sets.
//!
//! They come from one pass that sums the distances from a pivot, and their squares. That is accurate if
//! the pivot is within a standard deviation of the mean. The sums themselves show when it was not, and then
//! they are taken again around the mean. The first pivot is the mean of a sample, or 0 where a sample would
//! cost nearly as much as a second look.

use super::sets::Sets;
use crate::problem::Problem;

/// A constant set at the end of `f32`'s range takes three.
const MOST_RETRIES: usize = 4;
/// No sum of 2³² distances overflows with this weight.
const SHRINK: f32 = 1.0 / (1u64 << 33) as f32;
/// No distance's square underflows to 0 with this one.
const MAGNIFY: f32 = (1u128 << 100) as f32;

/// `sampled` is how many elements of each set are in the sums already, as a sample. `sum` adds up all
/// distances with a weight.
#[inline]
pub(super) fn find(
    problem: &Problem,
    sets: &Sets,
    sampled: Option<usize>,
    mut sum: impl FnMut(f32),
) {
    let may_hide = problem.has_transparency();
    if let Some(count) = sampled {
        sets.centre_on_sample(if may_hide { sets.take_visible() } else { count });
        sets.clear_sums();
    }
    sum(1.0);
    if may_hide {
        sets.recount(sets.take_visible() as u32);
    }
    let mut sum_again = |weight| {
        sets.clear_sums();
        sum(weight);
    };
    let mut has_shrunk = false;
    for _ in 0..if problem.centred() { MOST_RETRIES } else { 0 } {
        let found = sets.recentre();
        if found.has_overflowed && !std::mem::replace(&mut has_shrunk, true) {
            sum_again(SHRINK);
            sets.recentre_overflowed(SHRINK);
        } else if !found.has_moved {
            break;
        }
        sum_again(1.0);
    }
    sets.close_moments();
    if problem.has_tiny_eps() {
        sum_again(MAGNIFY);
        sets.mark_lost_spread();
    }
}
