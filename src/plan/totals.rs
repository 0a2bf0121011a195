//! Brings the partial sums of every piece together: moments, gradient sums and parameter gradients.

use super::kernel::{Flag, Role, Stage};
use super::memory::{Array, Location, Scratch};
use super::step::{Builder, Step};
use super::tiling::{self, Partials};
use super::{Target, limits};
use crate::geometry::{Cut, Spanned};
use crate::tensor::Axis;

/// An array of results, each summed over the pieces that differ only along some axes.
pub(super) struct Totals {
    pub role: Role,
    pub home: Location,
    len: usize,
    spanned: Spanned,
    /// Copies of the array in the scratch, each for its share of the pieces, and their number.
    stripes: Option<(Location, usize)>,
}

/// The results that one piece adds to: `rows` of `per_row`, from result `first` on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Share {
    pub first: usize,
    pub rows: usize,
    pub per_row: usize,
    pub row_stride: usize,
}

impl Share {
    fn line(per_row: usize) -> Self {
        Self { first: 0, rows: 1, per_row, row_stride: 0 }
    }
}

impl Totals {
    /// `is_alone` says that a single piece makes the whole array.
    pub fn new(
        role: Role,
        home: Location,
        len: usize,
        (cut, spanned, is_alone): (&Cut, Spanned, bool),
        scratch: &mut Scratch,
        target: &Target,
    ) -> Self {
        let room = target.binding_bytes() / 16 / (len * home.format.size());
        let count = cut.count_along(spanned).div_ceil(limits::ACCUMULATED_PIECES).min(room).max(1);
        // A call on slices would fetch the caller's array after every piece.
        let stays_home = is_alone || (count == 1 && home.array == Array::Scratch);
        let stripes = (!stays_home).then(|| (scratch.push(home.format, count * len), count));
        Self { role, home, len, spanned, stripes }
    }

    /// How the partials of piece `index` reach this array.
    pub fn merge_of(&self, cut: &Cut, index: usize, partials: Partials, share: Share) -> Merge {
        let (start, count) =
            self.stripes.as_ref().map_or((&self.home, 1), |(start, count)| (start, *count));
        let turn = cut.index_along(self.spanned, index);
        let results = start.skip(turn % count * self.len + share.first);
        let arrays = vec![MergedArray { role: self.role, partials: results.clone(), results }];
        Merge { arrays, partials, share, accumulates: turn >= count }
    }

    /// What is left to do after the last piece.
    pub fn last_merge(&self) -> Option<Merge> {
        let (stripes, lines) = self.stripes.clone()?;
        let arrays =
            vec![MergedArray { role: self.role, partials: stripes, results: self.home.clone() }];
        let partials = Partials { lines, width: self.len };
        Some(Merge { arrays, partials, share: Share::line(self.len), accumulates: false })
    }
}

pub(super) struct MergedArray {
    /// The role in which a reduction writes the partials.
    pub role: Role,
    pub partials: Location,
    pub results: Location,
}

pub(super) struct Merge {
    pub arrays: Vec<MergedArray>,
    partials: Partials,
    share: Share,
    accumulates: bool,
}

impl Merge {
    /// Whether the partials, written `elements` at a time, could be the results themselves.
    pub fn is_idle(&self, elements: usize) -> bool {
        let Share { rows, per_row, row_stride, .. } = self.share;
        !self.accumulates
            && self.partials.len() == rows * per_row
            && (rows == 1 || row_stride == per_row)
            && self.arrays.iter().all(|array| array.results.origin.is_multiple_of(elements))
    }

    /// Makes one of the merges for the scale and the bias, if they have the same shape.
    pub fn pair_up(merges: &mut Vec<Self>) {
        merges.dedup_by(|second, first| {
            let is_pair = first.arrays[0].role == Role::GradScale
                && (first.share, first.accumulates) == (second.share, second.accumulates)
                && first.partials.len() == second.partials.len();
            first.arrays.extend(second.arrays.drain(..if is_pair { 1 } else { 0 }));
            is_pair
        });
    }

    pub fn steps(mut self, scratch: &mut Scratch, target: &Target) -> Vec<Step> {
        let mut steps = Vec::new();
        loop {
            let Share { rows, per_row, row_stride, .. } = self.share;
            let Partials { lines, width } = self.partials;
            let (parts, side_by_side, results) = (lines / rows, width / per_row, rows * per_row);
            let tiling = tiling::merge(results, parts * side_by_side, side_by_side < 8, target);
            let chunks = tiling.frame.samples;

            let axis = |size, stride| Axis { size, stride };
            let from = [
                axis(side_by_side, 1),
                axis(parts, width),
                axis(per_row, side_by_side),
                axis(rows, parts * width),
            ];
            let to = if chunks == 1 {
                [axis(parts * side_by_side, 0), axis(per_row, 1), axis(rows, row_stride)]
            } else {
                [axis(parts * side_by_side, 0), axis(results, chunks), axis(chunks, 1)]
            };
            let mut builder = Builder::new(Stage::Merge, tiling);
            builder.flag(Flag::Accumulates, self.accumulates && chunks == 1);
            for array in &mut self.arrays {
                let (source, destination) = match array.role {
                    Role::GradScale => (Role::PartialScale, Role::GradScale),
                    Role::GradBias => (Role::PartialBias, Role::GradBias),
                    _ => (Role::Partials, Role::Statistics),
                };
                builder.flag(Flag::Backward, array.role != Role::Statistics);
                builder.array(source, array.partials.clone(), from, false);
                array.partials = if chunks == 1 {
                    array.results.clone()
                } else {
                    scratch.push(array.results.format, results * chunks)
                };
                builder.array(destination, array.partials.clone(), to, true);
            }
            steps.push(builder.finish(target));
            if chunks == 1 {
                return steps;
            }
            self.partials = Partials { lines: rows, width: per_row * chunks };
        }
    }
}
