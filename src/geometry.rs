//! Reduces every layer and layout to one five-axis array, and cuts that array into pieces.
//!
//! In the input's memory order the axes are `[samples, outer, groups, group, inner]`:
//!
//! | Tensor | `samples` | `outer` | `groups × group` | `inner` |
//! | --- | --- | --- | --- | --- |
//! | NCHW | N | 1 | C | H × W |
//! | NHWC | N | H × W | C | 1 |
//! | the last axes normalized | 1 | the others | the normalized axes, as one group | 1 |
//! | middle axes normalized | those before | the normalized axes | those after | 1 |
//!
//! A *set* is the elements that share statistics. The [`Scope`] says which axes it spans.
//!
//! Each axis is made of *dims*: as few as give every operand one stride along each.

use std::ops::Range;

pub(crate) const MAX_DIMS: usize = 10;

/// A size, a position or a stride for each dim, from the outermost.
pub(crate) type PerDim = [usize; MAX_DIMS];

/// Which dims a sum runs over.
pub(crate) type Spanned = [bool; MAX_DIMS];

/// One of the five axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Samples,
    Outer,
    Groups,
    Group,
    Inner,
}

/// Which axes a set spans besides `group` and `inner`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// No others: layer and RMS norm of the last axes.
    Row,
    /// `outer`: instance and group norm, and norms of middle axes.
    Sample,
    /// `outer` and `samples`: batch norm.
    Batch,
}

impl Scope {
    pub fn spans(self, part: Part) -> bool {
        match part {
            Part::Samples => self == Self::Batch,
            Part::Outer => self != Self::Row,
            Part::Groups => false,
            Part::Group | Part::Inner => true,
        }
    }
}

/// A size along each of the five axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axes {
    pub samples: usize,
    pub outer: usize,
    pub groups: usize,
    pub group: usize,
    pub inner: usize,
}

impl Axes {
    /// The product of the sizes that belong to each axis.
    #[inline]
    pub fn of(sizes: impl Iterator<Item = (Part, usize)>) -> Self {
        let mut all = [1; 5];
        sizes.for_each(|(part, size)| all[part as usize] *= size);
        let [samples, outer, groups, group, inner] = all;
        Self { samples, outer, groups, group, inner }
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

    fn sets(self, scope: Scope) -> usize {
        match scope {
            Scope::Row => self.samples * self.outer * self.groups,
            Scope::Sample => self.samples * self.groups,
            Scope::Batch => self.groups,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub size: Axes,
    pub scope: Scope,
    /// How many dims there are. None has a size of 1, and an empty tensor has none.
    pub rank: usize,
    pub dims: PerDim,
    pub parts: [Part; MAX_DIMS],
}

impl Geometry {
    pub fn sets(&self) -> usize {
        self.size.sets(self.scope)
    }

    pub fn set_len(&self) -> usize {
        let Axes { samples, outer, group, inner, .. } = self.size;
        match self.scope {
            Scope::Row => group * inner,
            Scope::Sample => outer * group * inner,
            Scope::Batch => samples * outer * group * inner,
        }
    }

    /// The dims that a set spans.
    pub fn spanned(&self) -> Spanned {
        self.parts.map(|part| self.scope.spans(part))
    }

    /// The strides of a dense array that has the dims for which `has` holds.
    #[inline]
    pub fn dense_strides(&self, has: impl Fn(usize) -> bool) -> PerDim {
        let (mut strides, mut stride) = ([0; MAX_DIMS], 1);
        for dim in (0..self.rank).rev().filter(|&dim| has(dim)) {
            strides[dim] = stride;
            stride *= self.dims[dim];
        }
        strides
    }

    /// Cuts a tensor that is not empty into contiguous boxes of at most `limit` elements.
    pub fn cut(&self, limit: usize) -> Cut<'_> {
        let (mut step, mut counts) = (self.dims, [1; MAX_DIMS]);
        let mut within = self.size.len();
        for (dim, &size) in self.dims[..self.rank].iter().enumerate() {
            if within <= limit {
                break;
            }
            within /= size;
            let most = (limit / within).max(1);
            // Even pieces, which start on vector boundaries where that costs little.
            let grain = if most >= 1024 { 64 } else { 1 };
            step[dim] = size.div_ceil(size.div_ceil(most / grain * grain)).next_multiple_of(grain);
            counts[dim] = size.div_ceil(step[dim]);
        }
        Cut { geometry: self, step, counts }
    }

    pub fn whole(&self) -> Piece<'_> {
        Piece { whole: self, start: [0; MAX_DIMS], dims: self.dims, size: self.size, first: 0 }
    }
}

/// A tensor's pieces, numbered in memory order.
///
/// A *cluster* is the fewest consecutive pieces that hold whole sets. All of a cluster must be
/// reduced before any of it is normalized.
#[derive(Debug)]
pub(crate) struct Cut<'a> {
    geometry: &'a Geometry,
    step: PerDim,
    counts: PerDim,
}

impl<'a> Cut<'a> {
    fn counts(&self) -> &[usize] {
        &self.counts[..self.geometry.rank]
    }

    pub fn pieces(&self) -> usize {
        self.counts().iter().product()
    }

    /// How many pieces differ only along these dims.
    pub fn count_along(&self, spanned: Spanned) -> usize {
        self.counts().iter().zip(spanned).filter(|dim| dim.1).map(|dim| dim.0).product()
    }

    /// How many of those come before the piece with this index.
    pub fn index_along(&self, spanned: Spanned, index: usize) -> usize {
        (0..self.geometry.rank).filter(|&dim| spanned[dim]).fold(0, |before, dim| {
            let within: usize = self.counts()[dim + 1..].iter().product();
            before * self.counts[dim] + index / within % self.counts[dim]
        })
    }

    pub fn cluster_len(&self) -> usize {
        let Geometry { scope, parts, rank, .. } = self.geometry;
        let first_parted = (0..*rank).find(|&dim| self.counts[dim] > 1 && scope.spans(parts[dim]));
        first_parted.map_or(1, |dim| self.counts()[dim..].iter().product())
    }

    /// The pieces of each cluster.
    pub fn clusters(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.cluster_len();
        (0..self.pieces()).step_by(len).map(move |first| first..first + len)
    }

    /// The sets that whole clusters hold.
    pub fn sets(&self, pieces: Range<usize>) -> Range<usize> {
        self.piece(pieces.start).sets().start..self.piece(pieces.end - 1).sets().end
    }

    pub fn piece(&self, mut index: usize) -> Piece<'a> {
        let (whole, mut piece) = (self.geometry, self.geometry.whole());
        for dim in (0..whole.rank).rev().filter(|&dim| self.counts[dim] > 1) {
            piece.start[dim] = index % self.counts[dim] * self.step[dim];
            piece.dims[dim] = self.step[dim].min(whole.dims[dim] - piece.start[dim]);
            index /= self.counts[dim];
        }
        piece.size = Axes::of(whole.parts.into_iter().zip(piece.dims).take(whole.rank));
        piece.first =
            (0..whole.rank).fold(0, |first, dim| first * whole.dims[dim] + piece.start[dim]);
        piece
    }
}

/// A box of the array whose elements are consecutive.
#[derive(Clone, Debug)]
pub(crate) struct Piece<'a> {
    pub whole: &'a Geometry,
    pub start: PerDim,
    pub dims: PerDim,
    pub size: Axes,
    /// The number of its first element.
    pub first: usize,
}

impl Piece<'_> {
    /// The sets that have elements in the piece.
    pub fn sets(&self) -> Range<usize> {
        let Geometry { scope, rank, dims, parts, .. } = self.whole;
        let kept = (0..*rank).filter(|&dim| !scope.spans(parts[dim]));
        let first = kept.fold(0, |first, dim| first * dims[dim] + self.start[dim]);
        first..first + self.size.sets(*scope)
    }
}
