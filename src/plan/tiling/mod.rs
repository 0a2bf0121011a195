//! Shares a piece among invocations. Each function returns a finished [`Tiling`].

mod fused;
mod holding;
mod pixels;
mod streaming;

pub(super) use streaming::merge;

use super::Target;
use super::addressing::Frame;
use super::kernel::{Flag, Flags, Shape};
use super::memory::VECTOR_BYTES;
use super::uniform::Sizes;
use crate::geometry::{Geometry, Part, Piece, Scope};
use crate::problem::Problem;
use crate::view::View;
use crate::{Operand, OperandDesc};

/// How many vectors an invocation can load at once. These are the only size classes.
const SLOT_CLASSES: [usize; 12] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64];

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub frame: Frame,
    pub shape: Shape,
    pub sizes: Sizes,
    pub flags: Flags,
    pub partials: Partials,
}

impl Tiling {
    /// An invocation for each vector of one row.
    pub fn flat(frame: Frame, lanes: usize, target: &Target) -> Self {
        let shape = Shape { lanes, ..Shape::single(target.workgroup()) };
        let workgroups = (frame.length / lanes).div_ceil(shape.workgroup);
        Self::new(frame, shape, Sizes { workgroups, ..Sizes::default() })
    }

    fn new(frame: Frame, shape: Shape, sizes: Sizes) -> Self {
        Self { frame, shape, sizes, flags: Flags::default(), partials: Partials::default() }
    }

    /// Sizes the grid for `sizes.teams`.
    fn of_teams(frame: Frame, shape: Shape, sizes: Sizes) -> Self {
        let tile = if sizes.tile > 0 { sizes.tile } else { shape.workgroup / shape.team };
        Self::new(frame, shape, Sizes { workgroups: sizes.teams.div_ceil(tile), tile, ..sizes })
    }

    /// Elements of each tensor that the dispatch reads or writes.
    pub fn elements_moved(&self) -> usize {
        let Frame { samples, rows, length, .. } = self.frame;
        samples * rows * if self.flags.has(Flag::EdgesOnly) { self.shape.lanes } else { length }
    }
}

/// The sums that a dispatch writes: `lines` of `width` values, each line in channel order.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Partials {
    pub lines: usize,
    pub width: usize,
}

impl Partials {
    pub fn len(self) -> usize {
        self.lines * self.width
    }
}

/// How runs of one length divide into vectors.
#[derive(Clone, Copy, Debug)]
struct Vectors {
    lanes: usize,
    ragged: bool,
    lead: usize,
    /// The fewest and the most whole vectors in a run.
    fewest: usize,
    most: usize,
}

/// A piece, with all that its tilings depend on.
pub(super) struct Tiler<'a> {
    pub problem: &'a Problem,
    pub target: &'a Target,
    pub piece: Piece<'a>,
}

fn lcm(a: usize, power_of_two: usize) -> usize {
    a * (power_of_two >> a.trailing_zeros().min(power_of_two.trailing_zeros()))
}

fn varies_along(view: &View, geometry: &Geometry, part: Part) -> bool {
    geometry.parts.into_iter().zip(view.strides).any(|(own, stride)| own == part && stride != 0)
}

fn slot_class(slots: usize) -> Option<usize> {
    SLOT_CLASSES.into_iter().find(|&class| class >= slots)
}

impl Tiler<'_> {
    /// Bytes in the widest of the tensors' elements, which limits the lanes.
    fn element_size(&self) -> usize {
        self.problem.tensors().map(OperandDesc::element_size).max().unwrap_or(4)
    }

    /// The same for the narrowest, which may share a word.
    fn least_element_size(&self) -> usize {
        self.problem.tensors().map(OperandDesc::element_size).min().unwrap_or(4)
    }

    fn views(&self) -> impl Iterator<Item = &View> {
        self.problem.tensors().map(|desc| &desc.view)
    }

    /// The divisions that it takes to find a vector in each tensor.
    fn divisions(&self) -> usize {
        self.problem
            .tensors()
            .map(|desc| desc.view.axes(self.piece.whole).count().saturating_sub(1))
            .sum()
    }

    /// Whether the sums of each channel give both its set's and the gradients of the scale and the bias.
    pub fn sums_channels(&self) -> bool {
        let Self { problem, piece, .. } = self;
        let strides_along = |view: &View, of: &'static [Part]| {
            let dims = piece.whole.parts.into_iter().zip(view.strides).take(piece.whole.rank);
            dims.filter(move |(part, _)| of.contains(part)).map(|(_, stride)| stride)
        };
        let is_steady = |view: &View| {
            strides_along(view, &[Part::Outer, Part::Inner]).all(|stride| stride == 0)
        };
        let is_by_channel = |view: &View| {
            is_steady(view)
                && strides_along(view, &[Part::Groups, Part::Group]).all(|stride| stride != 0)
        };
        piece.whole.scope != Scope::Row
            && problem.view(Operand::Scale).is_none_or(is_steady)
            && [Operand::GradScale, Operand::GradBias]
                .iter()
                .filter_map(|&own| problem.view(own))
                .all(is_by_channel)
    }

    /// Whether invocations walk down the piece's columns rather than along its rows.
    fn has_columns(&self) -> bool {
        let whole = self.piece.whole;
        whole.scope != Scope::Row
            && whole.size.outer > 1
            && whole.size.inner < self.target.tuning.short_plane
    }

    fn runs_of(&self, length: usize) -> Frame {
        Frame { first: self.piece.first, samples: 1, rows: self.piece.size.len() / length, length }
    }

    fn columns(&self) -> Frame {
        let (first, size) = (self.piece.first, self.piece.size);
        Frame { first, samples: size.samples, rows: size.outer, length: size.width() }
    }

    /// The widest vectors, up to `most` lanes, into which runs of this length divide evenly.
    fn aligned_lanes(&self, length: usize, most: usize) -> usize {
        let grains = self.views().map(|view| view.grain(self.piece.whole, self.piece.first));
        grains
            .fold(most.min(VECTOR_BYTES / self.element_size()), usize::min)
            .min(1 << length.trailing_zeros().min(3))
    }

    /// Lanes before the piece's first element, if that is the same in every tensor.
    fn lead(&self, lanes: usize) -> Option<usize> {
        let first = self.piece.first;
        let mut leads = self
            .views()
            .map(|view| view.is_dense(self.piece.whole).then(|| (view.offset + first) % lanes));
        let lead = leads.next()??;
        leads.all(|other| other == Some(lead)).then_some(lead)
    }

    /// With `parameters_vary`, wide ragged vectors would have to gather them lane by lane.
    fn vectors(&self, length: usize, most: usize, parameters_vary: bool) -> Vectors {
        let widest = most.min(VECTOR_BYTES / self.element_size());
        let aligned = self.aligned_lanes(length, widest);
        let is_long = length / aligned >= self.target.tuning.long_run && !parameters_vary;
        // Parts of words can be written only by atomics.
        let in_word = 4 / self.least_element_size();
        let least = if length > in_word { in_word } else { 1 };
        let lanes = if is_long { widest } else { least };
        match self.lead(lanes).filter(|_| lanes > aligned) {
            Some(lead) => {
                let fewest = (length + 1) / lanes - 1;
                Vectors { lanes, ragged: true, lead, fewest, most: length / lanes }
            }
            None => {
                let count = length / aligned;
                Vectors { lanes: aligned, ragged: false, lead: 0, fewest: count, most: count }
            }
        }
    }

    fn parameters(&self) -> impl Iterator<Item = &View> {
        [Operand::Scale, Operand::Bias, Operand::BroadcastAddend]
            .into_iter()
            .filter_map(|own| self.problem.view(own))
    }

    /// Whether a parameter changes within runs of this length.
    fn parameters_vary(&self, length: usize) -> bool {
        self.parameters().any(|view| view.varies_within(self.piece.whole, length))
    }

    /// Whether a parameter changes from one row of a sample to the next.
    fn parameters_vary_by_row(&self) -> bool {
        self.parameters().any(|view| varies_along(view, self.piece.whole, Part::Outer))
    }
}

impl Vectors {
    /// A run's two edges go to two members, unless it has only one.
    fn least_team(self, length: usize) -> usize {
        if self.ragged && (self.lanes > 2 || length.is_multiple_of(2)) { 2 } else { 1 }
    }

    /// Invocations for a run at `each` vectors apiece, but enough side by side to fill a sector.
    fn team(self, length: usize, each: usize, tiler: &Tiler) -> usize {
        let for_sector =
            (tiler.target.tuning.sector / (self.lanes * tiler.element_size())).min(self.most / 3);
        self.most.div_ceil(each).max(for_sector).max(self.least_team(length)).next_power_of_two()
    }
}
