//! Reduces every layer and layout to one five-axis array, and cuts that array into pieces.
//!
//! In memory order the axes are `[samples, outer, groups, group, inner]`:
//!
//! | Tensor | `outer` | `groups × group` | `inner` |
//! | --- | --- | --- | --- |
//! | NCHW | 1 | C | H × W |
//! | NHWC | H × W | C | 1 |
//! | layer and RMS norm | the leading axes | the normalized axes | 1 |
//!
//! A *set* is the elements that share statistics. The [`Scope`] says which axes it spans.

use std::ops::Range;

use crate::tensor::Axis;

/// Which of the five axes a sum runs over.
pub(crate) type Spanned = [bool; 5];

/// Which axes a set spans besides `group` and `inner`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// No others: layer and RMS norm.
    Row,
    /// `outer`: instance and group norm.
    Sample,
    /// `outer` and `samples`: batch norm.
    Batch,
}

/// A position or a size along each of the five axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axes {
    pub samples: usize,
    pub outer: usize,
    pub groups: usize,
    pub group: usize,
    pub inner: usize,
}

impl Axes {
    fn to_array(self) -> [usize; 5] {
        [self.samples, self.outer, self.groups, self.group, self.inner]
    }

    fn from_array([samples, outer, groups, group, inner]: [usize; 5]) -> Self {
        Self { samples, outer, groups, group, inner }
    }

    /// The axes of an array that has these strides, from the innermost.
    pub fn axes(self, strides: [usize; 5]) -> impl Iterator<Item = Axis> {
        self.to_array().into_iter().zip(strides).rev().map(|(size, stride)| Axis { size, stride })
    }

    pub fn channels(self) -> usize {
        self.groups * self.group
    }

    /// Elements in one step along `outer`.
    pub fn width(self) -> usize {
        self.channels() * self.inner
    }

    pub fn sample_len(self) -> usize {
        self.outer * self.width()
    }

    pub fn len(self) -> usize {
        self.samples * self.sample_len()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub size: Axes,
    pub scope: Scope,
}

impl Geometry {
    /// How the set's index grows with the sample, and with `outer`. It grows by 1 with the group.
    pub fn set_strides(self) -> (usize, usize) {
        match self.scope {
            Scope::Row => (self.size.outer, 1),
            Scope::Sample => (self.size.groups, 0),
            Scope::Batch => (0, 0),
        }
    }

    pub fn sets(self) -> usize {
        match self.scope {
            Scope::Batch => self.size.groups,
            _ => self.size.samples * self.set_strides().0,
        }
    }

    pub fn set_len(self) -> usize {
        self.size.len() / self.sets().max(1)
    }

    pub fn spanned_axes(self) -> Spanned {
        [self.scope == Scope::Batch, self.scope != Scope::Row, false, true, true]
    }

    /// Cuts a tensor that is not empty into contiguous boxes of at most `limit` elements.
    pub fn cut(self, limit: usize) -> Cut {
        let size = self.size.to_array();
        let mut step = size;
        for axis in 0..5 {
            let within: usize = size[axis + 1..].iter().product();
            if within <= limit {
                let most = (limit / within).min(size[axis]);
                // Even pieces, which start on vector boundaries where that costs little.
                let grain = if most >= 1024 { 64 } else { 1 };
                let pieces = size[axis].div_ceil(most / grain * grain);
                let even = size[axis].div_ceil(pieces).next_multiple_of(grain);
                step[axis] = if most == size[axis] { most } else { even };
                break;
            }
            step[axis] = 1;
        }
        Cut { geometry: self, step, counts: std::array::from_fn(|a| size[a].div_ceil(step[a])) }
    }
}

/// A tensor's pieces, numbered in memory order.
///
/// A *cluster* is the fewest consecutive pieces that hold whole sets. All of a cluster must be
/// reduced before any of it is normalized.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    geometry: Geometry,
    step: [usize; 5],
    counts: [usize; 5],
}

impl Cut {
    pub fn pieces(&self) -> usize {
        self.counts.iter().product()
    }

    /// How many pieces differ only along these axes.
    pub fn count_along(&self, spanned: Spanned) -> usize {
        (0..5).filter(|&axis| spanned[axis]).map(|axis| self.counts[axis]).product()
    }

    /// How many of those come before the piece with this index.
    pub fn index_along(&self, spanned: Spanned, index: usize) -> usize {
        (0..5).filter(|&axis| spanned[axis]).fold(0, |before, axis| {
            let within: usize = self.counts[axis + 1..].iter().product();
            before * self.counts[axis] + index / within % self.counts[axis]
        })
    }

    pub fn cluster_len(&self) -> usize {
        let spanned = self.geometry.spanned_axes();
        let first_parted = (0..5).find(|&axis| spanned[axis] && self.counts[axis] > 1);
        first_parted.map_or(1, |axis| self.counts[axis..].iter().product())
    }

    pub fn clusters(&self) -> usize {
        self.pieces() / self.cluster_len()
    }

    pub fn cluster(&self, index: usize) -> Range<usize> {
        index * self.cluster_len()..(index + 1) * self.cluster_len()
    }

    /// The sets that whole clusters hold.
    pub fn sets(&self, pieces: Range<usize>) -> Range<usize> {
        self.piece(pieces.start).sets().start..self.piece(pieces.end - 1).sets().end
    }

    pub fn piece(&self, mut index: usize) -> Piece {
        let whole = self.geometry.size.to_array();
        let (mut origin, mut size) = ([0; 5], whole);
        for axis in (0..5).rev().filter(|&axis| self.counts[axis] > 1) {
            origin[axis] = index % self.counts[axis] * self.step[axis];
            size[axis] = self.step[axis].min(whole[axis] - origin[axis]);
            index /= self.counts[axis];
        }
        Piece {
            whole: self.geometry,
            origin: Axes::from_array(origin),
            size: Axes::from_array(size),
        }
    }
}

/// A box of the five-axis array whose elements are consecutive.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub whole: Geometry,
    pub origin: Axes,
    pub size: Axes,
}

impl Piece {
    pub fn elements(&self) -> Range<usize> {
        let axes = self.origin.to_array().into_iter().zip(self.whole.size.to_array());
        let start = axes.fold(0, |index, (at, size)| index * size + at);
        start..start + self.size.len()
    }

    pub fn first_channel(&self) -> usize {
        self.origin.groups * self.whole.size.group + self.origin.group
    }

    /// The sets that have elements in the piece.
    pub fn sets(&self) -> Range<usize> {
        let (per_sample, per_row) = self.whole.set_strides();
        let first =
            self.origin.samples * per_sample + self.origin.outer * per_row + self.origin.groups;
        first..first + Geometry { size: self.size, scope: self.whole.scope }.sets()
    }
}
