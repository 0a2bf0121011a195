//! Brings the partial sums of every piece together: moments, gradient sums and parameter gradients.

use std::ops::Range;

use smallvec::SmallVec;

use super::kernel::{Flag, Format, Role, Stage};
use super::memory::{Array, Location, Scratch};
use super::step::Builder;
use super::tiling::{self, Partials};
use super::{Target, limits};
use crate::geometry::{Cut, Part, Spanned};
use crate::problem::Problem;
use crate::view::{Axis, View, joined};
use crate::{Access, OperandDesc};

/// A dense array of results, each summed over the elements that differ only along some dims.
pub(super) struct Totals<'a> {
    role: Role,
    pub spanned: Spanned,
    view: &'a View,
    /// The results that are being made.
    results: Range<usize>,
    home: Home<'a>,
    /// The results are added to what their array holds.
    accumulates: bool,
    /// Copies of the results in the scratch, each for its share of the pieces, and their number.
    stripes: Option<(Location, usize)>,
    cut: &'a Cut<'a>,
    target: &'a Target,
}

enum Home<'a> {
    Bound(Location),
    /// Each dispatch binds the part that it writes.
    Given(&'a OperandDesc),
}

/// The results that one piece adds to, in the order of its partials: `rows` of `per_row`.
#[derive(Clone, PartialEq)]
struct Share {
    rows: usize,
    per_row: usize,
    /// Where they lie, from the innermost axis.
    axes: SmallVec<Axis, 2>,
}

impl<'a> Totals<'a> {
    /// The records of a cluster's sets.
    pub fn of_sets(
        role: Role,
        records: &Location,
        (problem, sets): (&'a Problem, &Range<usize>),
        cut: &'a Cut<'a>,
        scratch: &mut Scratch,
        target: &'a Target,
    ) -> Self {
        let (spanned, view, home) =
            (problem.geometry.spanned(), &problem.sets, Home::Bound(records.clone()));
        let totals = Self {
            role,
            spanned,
            view,
            results: sets.clone(),
            home,
            accumulates: false,
            stripes: None,
            cut,
            target,
        };
        // A call on slices would fetch the caller's array after every piece.
        let stays_home = cut.cluster_len() == 1
            || (records.array == Array::Scratch && totals.stripe_count(Format::Record) == 1);
        if stays_home { totals } else { totals.striped(Format::Record, scratch) }
    }

    /// The gradient of a parameter.
    pub fn of_gradient(
        desc: &'a OperandDesc,
        role: Role,
        cut: &'a Cut<'a>,
        scratch: &mut Scratch,
        target: &'a Target,
    ) -> Self {
        let (view, home, accumulates) =
            (&desc.view, Home::Given(desc), desc.access == Access::Update);
        let spanned = view.strides.map(|stride| stride == 0);
        let totals = Self {
            role,
            spanned,
            view,
            results: 0..view.extent,
            home,
            accumulates,
            stripes: None,
            cut,
            target,
        };
        // Then each piece has a window of the array to itself.
        let first = cut.piece(0);
        let stays_home =
            cut.count_along(spanned) == 1 && view.addresses(&first).len() == view.len_in(&first);
        if stays_home { totals } else { totals.striped(Format::WORD, scratch) }
    }

    fn stripe_count(&self, format: Format) -> usize {
        let room = self.target.binding_bytes() / 16 / (self.results.len() * format.size());
        self.cut.count_along(self.spanned).div_ceil(limits::ACCUMULATED_PIECES).min(room).max(1)
    }

    fn striped(self, format: Format, scratch: &mut Scratch) -> Self {
        let count = self.stripe_count(format);
        Self { stripes: Some((scratch.push(format, count * self.results.len()), count)), ..self }
    }

    fn home(&self, results: Range<usize>) -> Location {
        match &self.home {
            Home::Bound(location) => location.skip(results.start),
            Home::Given(desc) => {
                Location::of(desc, results.clone(), self.target).skip(results.start)
            }
        }
    }

    /// How the partials of piece `index` reach this array. They have a row for each of the results along
    /// `samples` and `outer`, unless the number of `rows` is given.
    pub fn merge_of(&self, index: usize, partials: Partials, rows: Option<usize>) -> Merge {
        let (piece, turn) = (self.cut.piece(index), self.cut.index_along(self.spanned, index));
        let kept = (0..piece.whole.rank).rev().filter(|&dim| !self.spanned[dim]);
        let outer = kept
            .clone()
            .filter(|&dim| matches!(piece.whole.parts[dim], Part::Samples | Part::Outer));
        let rows = rows.unwrap_or_else(|| outer.map(|dim| piece.dims[dim]).product());
        let axes =
            joined(kept.map(|dim| Axis { size: piece.dims[dim], stride: self.view.strides[dim] }))
                .collect();
        let share = Share { rows, per_row: self.view.len_in(&piece) / rows, axes };

        let own = self.view.addresses(&piece);
        let (results, accumulates) = match &self.stripes {
            Some((first, count)) => (
                first.skip(turn % count * self.results.len() + own.start - self.results.start),
                turn >= *count,
            ),
            None => (self.home(own), self.accumulates || turn > 0),
        };
        let arrays = vec![MergedArray { role: self.role, partials: results.clone(), results }];
        Merge { arrays, partials, share, accumulates }
    }

    /// What is left to do after the last piece.
    pub fn last_merge(&self) -> Option<Merge> {
        let ((stripes, lines), width) = (self.stripes.clone()?, self.results.len());
        let arrays = vec![MergedArray {
            role: self.role,
            partials: stripes,
            results: self.home(self.results.clone()),
        }];
        let share = Share {
            rows: 1,
            per_row: width,
            axes: [Axis { size: width, stride: 1 }].into_iter().collect(),
        };
        Some(Merge {
            arrays,
            partials: Partials { lines, width },
            share,
            accumulates: self.accumulates,
        })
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
        !self.accumulates
            && self.partials.len() == self.share.rows * self.share.per_row
            && matches!(self.share.axes[..], [] | [Axis { stride: 1, .. }])
            && self.arrays.iter().all(|array| array.results.origin.is_multiple_of(elements))
    }

    /// Makes one of the merges for the scale and the bias, if they have the same shape.
    pub fn pair_up(merges: &mut Vec<Self>) {
        merges.dedup_by(|second, first| {
            let is_pair = first.arrays.len() == 1
                && first.arrays[0].role == Role::GradScale
                && (&first.share, first.accumulates) == (&second.share, second.accumulates)
                && first.partials.len() == second.partials.len();
            first.arrays.extend(second.arrays.drain(..if is_pair { 1 } else { 0 }));
            is_pair
        });
    }

    pub fn builders(mut self, scratch: &mut Scratch, target: &Target) -> Vec<Builder> {
        let mut builders = Vec::new();
        loop {
            let Share { rows, per_row, .. } = self.share;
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
            let in_chunks = [axis(results, chunks), axis(chunks, 1)];
            let each = if chunks == 1 { &self.share.axes[..] } else { &in_chunks };
            let to = [axis(parts * side_by_side, 0)].into_iter().chain(each.iter().copied());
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
                builder.array(destination, array.partials.clone(), to.clone(), true);
            }
            builders.push(builder);
            if chunks == 1 {
                return builders;
            }
            self.partials = Partials { lines: rows, width: per_row * chunks };
        }
    }
}
