//! Puts a tensor's axes into the order in which they are walked, and joins them into dims.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::SmallVec;

use super::strided::Strided;
use crate::geometry::{Axes, Geometry, MAX_DIMS, Part, Scope};
use crate::layer::{Kind, Normalized};
use crate::view::View;
use crate::{Error, Layer, Layout, Result, TensorDesc};

/// What a layer makes of a tensor's axes.
#[derive(Clone, Debug)]
pub(crate) struct Meaning {
    /// The channels, or the normalized axes: those that a flat list of parameters runs along.
    pub channels: Range<usize>,
    /// Whether those are the normalized axes.
    pub are_normalized: bool,
}

impl Meaning {
    #[inline]
    pub fn new(layer: &Layer, tensor: &TensorDesc) -> Result<Self> {
        let rank = tensor.shape.len();
        let Kind::Axes { normalized, .. } = &layer.kind else {
            if rank < 2 {
                return Err(Error::Rank { rank, least: 2 });
            }
            let axis = if tensor.layout == Layout::Nchw { 1 } else { rank - 1 };
            return Ok(Self { channels: axis..axis + 1, are_normalized: false });
        };
        let resolve = |axis: isize| {
            let index = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
            index.filter(|&index| index < rank).ok_or(Error::Axis { axis, rank })
        };
        let channels = match normalized {
            Normalized::From(axis) => resolve(*axis)?..rank,
            Normalized::Exactly(axes) => {
                let mut all = axes.iter().map(|&axis| resolve(axis)).collect::<Result<Vec<_>>>()?;
                all.sort_unstable();
                let range = all.first().map_or(0..0, |&first| first..first + all.len());
                if range.is_empty() || !all.into_iter().eq(range.clone()) {
                    return Err(Error::AxesApart(axes.to_vec()));
                }
                range
            }
        };
        Ok(Self { channels, are_normalized: true })
    }

    /// The tensor's axis for each axis of a parameter of this shape, as [`Param::shape`](crate::Param::shape)
    /// tells.
    pub fn axes_of(&self, shape: &[usize], tensor: &[usize]) -> SmallVec<usize, 5> {
        let (rank, own) = (tensor.len(), self.channels.clone());
        match *shape {
            _ if shape.len() >= rank => (0..rank).collect(),
            _ if shape.len() == own.len() => own.collect(),
            [_, channels] if !self.are_normalized && channels == tensor[own.start] => {
                [0, own.start].into_iter().collect()
            }
            _ => (rank - shape.len()..rank).collect(),
        }
    }

    /// The axis along which lengths count, in a layer that has channels.
    pub fn first_spatial(&self) -> usize {
        if self.channels.start == 1 { 2 } else { 1 }
    }
}

/// An axis of the tensor, or one of the two that group norm makes of the channels.
#[derive(Clone, Copy)]
struct Entry {
    axis: usize,
    size: usize,
    /// Steps along the tensor's axis for each along this.
    step: usize,
    part: Part,
}

pub(super) struct Order {
    entries: SmallVec<Entry, 6>,
    scope: Scope,
}

impl Order {
    /// Follows the input's strides as far as the sets keep their numbers, which go by the shape. With
    /// `samples_differ`, batch norm does not take its samples for more rows. Images go row by row, with
    /// their channels last.
    #[inline]
    pub fn new(
        layer: &Layer,
        shape: &[usize],
        meaning: &Meaning,
        strides: &[usize],
        samples_differ: bool,
        is_image: bool,
    ) -> Result<Self> {
        let own = &meaning.channels;
        let entry = |part| move |axis| Entry { axis, size: shape[axis], step: 1, part };
        let others = (0..own.start).chain(own.end..shape.len());
        let mut entries = SmallVec::<_, 6>::new();
        let by_stride = |entry: &Entry| Reverse(strides[entry.axis]);

        if meaning.are_normalized {
            let least = own.clone().filter(|&axis| shape[axis] > 1).map(|axis| strides[axis]).min();
            let lies_within = |&axis: &usize| {
                shape[axis] <= 1 || least.is_some_and(|least| strides[axis] < least)
            };
            let inside = others.clone().rev().take_while(lies_within);
            let (count, product) =
                inside.fold((0, 1), |(count, all), axis| (count + 1, all * shape[axis]));
            let (scope, [before, normalized], inside) = match product {
                1 => (Scope::Row, [Part::Outer, Part::Group], 0),
                _ => (Scope::Sample, [Part::Samples, Part::Outer], count),
            };
            let outside = shape.len() - own.len() - inside;
            entries.extend(others.clone().take(outside).map(entry(before)));
            entries.extend(own.clone().map(entry(normalized)));
            entries[outside..].sort_by_key(by_stride);
            entries.extend(others.skip(outside).map(entry(Part::Groups)));
            return Ok(Self { entries, scope });
        }

        let (axis, channels) = (own.start, shape[own.start]);
        let (groups, group, scope) = match layer.kind {
            Kind::Group(groups)
                if groups == 0
                    || channels % groups != 0
                    || groups.checked_mul(shape[0]).is_none() =>
            {
                return Err(Error::Groups { groups, channels });
            }
            Kind::Group(groups) => (groups, channels / groups, Scope::Sample),
            Kind::Instance => (channels, 1, Scope::Sample),
            _ => (channels, 1, Scope::Batch),
        };
        let spatial = others.skip(1);
        let mut long = spatial.clone().filter(|&other| shape[other] > 1);
        let channels_last =
            is_image || (channels > 1 && long.all(|other| strides[other] > strides[axis]));
        let both = [
            Entry { axis, size: groups, step: group, part: Part::Groups },
            Entry { axis, size: group, step: 1, part: Part::Group },
        ];

        // More rows give kernels longer columns.
        entries.push(entry(if scope == Scope::Batch && !samples_differ {
            Part::Outer
        } else {
            Part::Samples
        })(0));
        entries.extend(both.into_iter().filter(|_| !channels_last));
        let first_spatial = entries.len();
        entries.extend(spatial.map(entry(if channels_last { Part::Outer } else { Part::Inner })));
        // Padding is at the end of each plane only while its axis stays first.
        if layer.lengths.is_none() && !is_image {
            entries[first_spatial..].sort_by_key(by_stride);
        }
        entries.extend(both.into_iter().filter(|_| channels_last));
        Ok(Self { entries, scope })
    }

    /// Joins neighbouring axes wherever all of these strides allow it.
    #[inline]
    pub fn geometry<'a>(
        &mut self,
        all: impl Iterator<Item = &'a [usize]> + Clone,
    ) -> Result<Geometry> {
        let size = Axes::of(self.entries.iter().map(|entry| (entry.part, entry.size)));
        self.entries.retain(|entry| entry.size > 1 && size.len() > 0);
        self.entries.dedup_by(|inner, outer| {
            let continues = |strides: &[usize]| {
                strides[inner.axis].checked_mul(inner.step * inner.size)
                    == Some(strides[outer.axis] * outer.step)
            };
            let is_joined = inner.part == outer.part && all.clone().all(continues);
            if is_joined {
                *outer = Entry { size: outer.size * inner.size, ..*inner };
            }
            is_joined
        });
        let rank = self.entries.len();
        if rank > MAX_DIMS {
            return Err(Error::TooLarge(
                "the strides and broadcasts together part more than 10 axes",
            ));
        }
        let (mut dims, mut parts) = ([1; MAX_DIMS], [Part::Groups; MAX_DIMS]);
        for (dim, entry) in self.entries.iter().enumerate() {
            (dims[dim], parts[dim]) = (entry.size, entry.part);
        }
        Ok(Geometry { size, scope: self.scope, rank, dims, parts })
    }

    /// For an array that [`geometry`](Self::geometry) was told of.
    #[inline]
    pub fn view(&self, array: &Strided) -> View {
        let mut view = View { offset: array.offset, strides: [0; MAX_DIMS], extent: array.extent };
        for (stride, entry) in view.strides.iter_mut().zip(&self.entries) {
            *stride = array.strides[entry.axis] * entry.step;
        }
        view
    }
}
