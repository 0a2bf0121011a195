//! Fits a kernel's bindings to the buffers that it is given.
//!
//! wgpu refuses one buffer bound both read-only and read-write, and browsers refuse writable
//! bindings that overlap. So operands on the same bytes share a binding, and every binding of a
//! buffer that is written is writable.

use super::dispatch::Dispatch;
use super::kernel::{Kernel, Role};
use super::memory::Array;
use crate::Operand;

/// What a binding is an array of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cell {
    Atomic,
    Word,
    Pair,
    Vector,
}

impl Cell {
    pub fn bytes(self) -> usize {
        match self {
            Self::Atomic | Self::Word => 4,
            Self::Pair => 8,
            Self::Vector => 16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binding {
    /// The first operand on these bytes, whose declaration the others use.
    pub owner: Role,
    pub cell: Cell,
    pub writable: bool,
}

/// All that a shader's text depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub kernel: Kernel,
    /// For each of the kernel's operands, unless it needs no array.
    pub bindings: Vec<Option<Binding>>,
}

impl Variant {
    /// The WGSL, with the guards that only this back end's compilers need.
    pub fn source_for(&self, backend: wgpu::Backend) -> String {
        let mut guarded = self.clone();
        let flags = &mut guarded.kernel.flags;
        *flags = flags.with(super::kernel::Flag::RegroupsSums, backend == wgpu::Backend::Gl);
        guarded.source()
    }

    /// The distinct bindings, each with the index of its owner among the operands.
    pub fn owned_bindings(&self) -> impl Iterator<Item = (usize, Binding)> {
        let all = self.kernel.operands.iter().zip(&self.bindings).enumerate();
        all.filter_map(|(index, (access, binding))| {
            Some((index, binding.filter(|binding| binding.owner == access.role)?))
        })
    }
}

/// Where an array lies, in a buffer that is known by a `B`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Placement<B> {
    pub buffer: B,
    pub offset: u64,
    pub bytes: usize,
    /// Bytes from the offset to the buffer's end.
    pub room: u64,
}

impl Dispatch {
    /// The variant for arrays that lie at these places, one for each of the kernel's operands.
    pub fn variant<B: PartialEq>(&self, places: &[Option<Placement<B>>]) -> Variant {
        let placed = || {
            let both = self.kernel.operands.iter().zip(places);
            both.filter_map(|(access, place)| Some((access, place.as_ref()?)))
        };
        let binding = |place: &Placement<B>| {
            let sharing = || placed().filter(|other| other.1 == place).map(|(access, _)| access);
            let widest = sharing().map(|access| access.width).max()?;
            // A narrower store would be a part of a cell, which not all devices write alone.
            let is_narrowed = sharing().any(|access| access.written && access.width < widest);
            let fits = place.bytes.next_multiple_of(widest) as u64 <= place.room;
            let cell = match widest {
                _ if sharing().any(|access| access.atomic) => Cell::Atomic,
                16 if fits && !is_narrowed => Cell::Vector,
                8 if fits && !is_narrowed => Cell::Pair,
                _ => Cell::Word,
            };
            let writable =
                placed().any(|(access, other)| access.written && other.buffer == place.buffer);
            Some(Binding { owner: sharing().next()?.role, cell, writable })
        };
        let bindings = places.iter().map(|place| place.as_ref().and_then(binding)).collect();
        Variant { kernel: self.kernel.clone(), bindings }
    }

    /// The variant for long enough buffers, where `buffer_of` gives the same name to operands that
    /// are one array.
    pub fn variant_with(&self, buffer_of: impl Fn(Operand) -> Operand) -> Variant {
        let place = |array: &Array| {
            let buffer = match array {
                Array::Operand(window) => Some(buffer_of(window.operand)),
                Array::Scratch => Some(Operand::Scratch),
                Array::Constants => None,
            };
            Placement { buffer, offset: 0, bytes: 0, room: 0 }
        };
        self.variant(&self.arrays.iter().map(|array| array.as_ref().map(place)).collect::<Vec<_>>())
    }
}
