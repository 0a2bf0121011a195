//! The arrays that dispatches bind: parts of the caller's operands, the constants and the scratch.

use std::ops::Range;

use super::Target;
use super::kernel::Format;
use crate::operand::OperandMap;
use crate::problem::Problem;
use crate::{Lengths, Operand, Param};

/// Bytes in the widest load or store.
pub(crate) const VECTOR_BYTES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Array {
    Operand(Window),
    /// The parameters that came from the host.
    Constants,
    /// Whatever one dispatch leaves for another.
    Scratch,
}

/// The part of an operand that a dispatch binds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub operand: Operand,
    pub elements: Range<usize>,
    /// From an aligned offset to the last element's last byte.
    pub bytes: Range<usize>,
}

/// Where a small array lies.
#[derive(Clone, Debug)]
pub(super) struct Location {
    pub array: Array,
    pub format: Format,
    /// Element 0, counted from the start of the binding. It wraps if it lies before that.
    pub origin: usize,
}

impl Location {
    /// Binds these elements of one of the caller's operands.
    pub fn of(
        problem: &Problem,
        operand: Operand,
        elements: Range<usize>,
        target: &Target,
    ) -> Self {
        let need = problem.need(operand);
        let (view, size) = (&need.view, need.element_size());
        let start = view.address(elements.start) * size / target.alignment() * target.alignment();
        let bytes = start..(view.address(elements.end - 1) + 1) * size;
        Self {
            array: Array::Operand(Window { operand, elements, bytes }),
            format: if size == 16 {
                Format::Record
            } else {
                need.dtype.map_or(Format::WORD, Format::Float)
            },
            origin: view.offset.wrapping_sub(start / size),
        }
    }

    pub fn whole(problem: &Problem, operand: Operand, target: &Target) -> Self {
        Self::of(problem, operand, 0..problem.need(operand).view.extent, target)
    }

    /// The same array from element `first` on.
    #[must_use]
    pub fn skip(&self, first: usize) -> Self {
        Self { origin: self.origin.wrapping_add(first), ..self.clone() }
    }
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

/// The layout of the parameters that came from the host. It depends on the layer alone.
#[derive(Clone, Debug, Default)]
pub(crate) struct Constants {
    /// In words.
    starts: OperandMap<usize>,
    pub bytes: usize,
}

impl Constants {
    pub(super) fn new(problem: &Problem) -> Self {
        let mut constants = Self::default();
        for (operand, bytes) in Self::arrays(problem) {
            constants.starts.insert(operand, constants.bytes / 4);
            constants.bytes += bytes.len().next_multiple_of(VECTOR_BYTES);
        }
        constants
    }

    fn arrays(problem: &Problem) -> impl Iterator<Item = (Operand, &[u8])> {
        let params = problem.params().filter_map(|(operand, param)| match param {
            Param::Values(values) => Some((operand, bytemuck::cast_slice(values))),
            _ => None,
        });
        params.chain(match &problem.layer.lengths {
            Some(Lengths::Values(lengths)) => {
                Some((Operand::Lengths, bytemuck::cast_slice(lengths)))
            }
            _ => None,
        })
    }

    /// Where each array starts, in words.
    pub(super) fn starts(&self) -> impl Iterator<Item = (Operand, usize)> {
        self.starts.iter().map(|(operand, &start)| (operand, start))
    }

    pub(super) fn contents(&self, problem: &Problem) -> Vec<u8> {
        let mut all = Vec::with_capacity(self.bytes);
        for (_, bytes) in Self::arrays(problem) {
            all.extend_from_slice(bytes);
            all.resize(all.len().next_multiple_of(VECTOR_BYTES), 0);
        }
        all
    }
}
