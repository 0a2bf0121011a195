//! The arrays that dispatches bind: parts of the caller's operands, the constants and the scratch.

use std::ops::Range;

use super::Target;
use super::kernel::Format;
use crate::geometry::Piece;
use crate::problem::Problem;
use crate::{Layer, Lengths, Operand, OperandDesc};

/// Bytes in the widest load or store.
pub(crate) const VECTOR_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Array {
    Operand(Window),
    /// The parameters that the layer holds, which are so many bytes.
    Constants(usize),
    /// Whatever one dispatch leaves for another.
    Scratch,
    Texture(Operand),
}

impl Array {
    /// How many bytes a dispatch binds, unless it is a texture, or the scratch, which is still growing.
    pub fn bytes(&self) -> Option<usize> {
        match self {
            Self::Operand(window) => Some(window.bytes.len()),
            Self::Constants(bytes) => Some(*bytes),
            Self::Scratch | Self::Texture(_) => None,
        }
    }
}

/// The part of an operand that a dispatch binds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub operand: Operand,
    /// The addresses that it is for.
    pub elements: Range<usize>,
    /// From an aligned offset to the last element's last byte.
    pub bytes: Range<usize>,
}

/// Where an array lies.
#[derive(Clone, Debug)]
pub(super) struct Location {
    pub array: Array,
    pub format: Format,
    /// Element 0, counted from the start of the binding. It wraps if it lies before that.
    pub origin: usize,
}

impl Location {
    /// Binds these addresses of one of the caller's operands.
    pub fn of(desc: &OperandDesc, elements: Range<usize>, target: &Target) -> Self {
        let size = desc.element_size();
        let start = (elements.start * size) & !(target.alignment() - 1);
        let bytes = start..elements.end * size;
        Self {
            array: Array::Operand(Window { operand: desc.operand, elements, bytes }),
            format: if size == 16 {
                Format::Record
            } else {
                desc.dtype.map_or(Format::WORD, Format::Float)
            },
            origin: (start >> size.ilog2()).wrapping_neg(),
        }
    }

    /// Binds what a piece has of an operand.
    pub fn in_piece(desc: &OperandDesc, piece: &Piece, target: &Target) -> Self {
        if let (Some(_), Some(dtype)) = (desc.texture_format(), desc.dtype) {
            return Self {
                array: Array::Texture(desc.operand),
                format: Format::Float(dtype),
                origin: 0,
            };
        }
        let Range { start, end } = desc.view.addresses(piece);
        Self::of(desc, start..end + usize::from(desc.has_alpha()), target)
    }

    pub fn whole(desc: &OperandDesc, target: &Target) -> Self {
        Self::of(desc, 0..desc.view.extent, target)
    }

    /// The same array from element `first` on.
    #[must_use]
    pub fn skip(&self, first: usize) -> Self {
        Self { origin: self.origin.wrapping_add(first), ..self.clone() }
    }
}

/// Whether a parameter has gaps, and is bound from the start of its array. Chunks of one array, as in
/// adaLN, then share a binding where they could not have two that overlap.
pub(crate) fn is_bound_as_chunk(problem: &Problem, desc: &OperandDesc, target: &Target) -> bool {
    let has_gaps =
        || desc.view.extent - desc.view.offset > desc.view.len_in(&problem.geometry.whole());
    desc.is_placed
        && !desc.operand.is_tensor()
        && desc.bytes() <= target.binding_bytes()
        && has_gaps()
}

/// Hands out the scratch like a stack, so that later pieces use the same bytes again.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    pub used: usize,
    pub most: usize,
}

impl Scratch {
    pub fn push(&mut self, format: Format, len: usize) -> Location {
        let origin = self.used / format.size();
        self.used += (len * format.size()).next_multiple_of(VECTOR_BYTES);
        self.most = self.most.max(self.used);
        Location { array: Array::Scratch, format, origin }
    }
}

/// The arrays that a layer holds, one after another. They depend on the layer alone.
#[derive(Clone, Copy)]
pub(super) struct Constants<'a>(pub &'a Layer);

impl<'a> Constants<'a> {
    /// Each array, and where it starts.
    fn arrays(self) -> impl Iterator<Item = (Operand, &'a [u8], usize)> {
        let params = self.0.params().filter(|(_, param)| !param.is_scalar());
        let params =
            params.map(|(operand, param)| (operand, bytemuck::cast_slice(param.on_host())));
        let lengths = match &self.0.lengths {
            Some(Lengths::Values(lengths)) => {
                Some((Operand::Lengths, bytemuck::cast_slice(lengths)))
            }
            _ => None,
        };
        params.chain(lengths).scan(0, |end, (operand, bytes): (_, &[u8])| {
            let start = std::mem::replace(end, *end + bytes.len().next_multiple_of(VECTOR_BYTES));
            Some((operand, bytes, start))
        })
    }

    pub fn bytes(self) -> usize {
        self.arrays()
            .last()
            .map_or(0, |(_, bytes, start)| start + bytes.len().next_multiple_of(VECTOR_BYTES))
    }

    pub fn locate(self, operand: Operand) -> Option<Location> {
        let (_, _, start) = self.arrays().find(|array| array.0 == operand)?;
        Some(Location {
            array: Array::Constants(self.bytes()),
            format: Format::WORD,
            origin: start / 4,
        })
    }

    pub fn contents(self) -> Vec<u8> {
        let mut all = vec![0; self.bytes()];
        self.arrays()
            .for_each(|(_, bytes, start)| all[start..][..bytes.len()].copy_from_slice(bytes));
        all
    }
}
