//! A step is a dispatch whose buffers are not known yet. It is made of a tiling and its operands.

use std::sync::Arc;

use super::addressing::{Addressing, COLUMN, Frame, ROW, SAMPLE, Term, VECTOR};
use super::kernel::{Flag, Flags, Format, Kernel, OperandUse, Role, Spread, Stage, TermUse};
use super::memory::{Array, Location};
use super::tiling::Tiling;
use super::uniform::{self, Bases, Numbers};
use super::{Strategy, Target};
use crate::DType;
use crate::pixels::Pixels;
use crate::view::Axis;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    pub kernel: Arc<Kernel>,
    /// For each of the kernel's operands, the array that holds it, unless it needs none.
    pub arrays: Vec<Option<Array>>,
    pub uniform: Vec<u32>,
    pub grid: [u32; 3],
    pub bytes_moved: usize,
}

impl Step {
    pub fn strategy(&self) -> Option<Strategy> {
        match self.kernel.stage {
            Stage::FusedRows | Stage::FusedColumns => Some(Strategy::Fused),
            Stage::Cooperative => Some(Strategy::Cooperative),
            _ => None,
        }
    }

    pub fn operands(&self) -> impl Iterator<Item = (&OperandUse, &Array)> {
        let both = self.kernel.operands.iter().zip(&self.arrays);
        both.filter_map(|(access, array)| Some((access, array.as_ref()?)))
    }
}

pub(super) struct Builder {
    stage: Stage,
    tiling: Tiling,
    pub numbers: Numbers,
    flags: Flags,
    operands: Vec<OperandUse>,
    arrays: Vec<Option<Array>>,
    bases: Bases,
    terms: Vec<Term>,
    bytes_moved: usize,
}

impl Builder {
    pub fn new(stage: Stage, tiling: Tiling) -> Self {
        Self {
            stage,
            tiling,
            numbers: Numbers::default(),
            flags: tiling.flags,
            operands: Vec::with_capacity(8),
            arrays: Vec::with_capacity(8),
            bases: Bases::default(),
            terms: Vec::new(),
            bytes_moved: 0,
        }
    }

    pub fn flag(&mut self, flag: Flag, is_set: bool) {
        self.flags = self.flags.with(flag, is_set);
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.arrays.iter().flatten()
    }

    /// Storage bindings, if each of the caller's operands has a buffer of its own.
    pub fn binding_count(&self) -> usize {
        let is_first = |index: usize| !self.arrays[..index].contains(&self.arrays[index]);
        (0..self.arrays.len())
            .filter(|&index| {
                !matches!(self.arrays[index], None | Some(Array::Texture(_))) && is_first(index)
            })
            .count()
    }

    /// Has the kernel find an array at byte `start` of the scratch, and says whether it writes it.
    pub fn move_to_scratch(&mut self, array: &Array, start: usize) -> bool {
        let mut is_written = false;
        for (used, own) in self
            .operands
            .iter_mut()
            .zip(&mut self.arrays)
            .filter(|own| own.1.as_ref() == Some(array))
        {
            let unit = if matches!(used.spread, Spread::Dense | Spread::Pixel) {
                used.width
            } else {
                used.format.size()
            };
            let base = &mut self.bases[used.role as usize];
            (*base, *own) = (base.wrapping_add((start / unit) as u32), Some(Array::Scratch));
            used.starts_at_zero = false;
            is_written |= used.written;
        }
        is_written
    }

    /// Whether the scale and the bias can be folded into the statistics once, for all of an
    /// invocation's vectors. Only a 16-bit output has the slow path that this may need.
    fn folds(&self) -> bool {
        use Role::{Bias, Mean, Output, Scale, Statistics, Variance};
        let mut varying = self.operands.iter().filter(|used| used.varies);
        let has_slow_path = |used: &OperandUse| used.format.size() == 2 && !used.is_texture();
        self.operands.iter().any(|used| used.role == Output && has_slow_path(used))
            && !varying.any(|used| matches!(used.role, Scale | Bias | Mean | Variance | Statistics))
    }

    /// One number for all elements.
    pub fn number(&mut self, role: Role, value: f32) {
        let addressing = Addressing { base: value.to_bits() as usize, terms: Vec::new() };
        self.add(role, None, Spread::Scalar, addressing, 1, false);
    }

    /// A tensor that is read or written a whole vector at a time. A dense one has no `axes`.
    pub fn tensor(
        &mut self,
        role: Role,
        location: Location,
        axes: Option<impl IntoIterator<Item = Axis>>,
        written: bool,
    ) {
        let Tiling { frame, shape, sizes, .. } = self.tiling;
        let (spread, addressing) = if let Some(axes) = axes {
            (Spread::Gather, self.addressing(&location, axes))
        } else {
            let base = location.origin.wrapping_add(frame.first).wrapping_sub(sizes.lead);
            (Spread::Dense, Addressing { base: base / shape.lanes, terms: Vec::new() })
        };
        self.bytes_moved += self.tiling.elements_moved() * location.format.size();
        self.flag(Flag::Narrows, written && location.format.size() == 2);
        self.add(role, Some(location), spread, addressing, shape.lanes, written);
    }

    /// A tensor of a kernel whose vectors are pixels, with its channels' stride and its pixels' axes.
    pub fn pixels(
        &mut self,
        role: Role,
        location: Location,
        (spread, pixels): (Spread, Option<Pixels>),
        (channel, axes): (usize, impl Iterator<Item = Axis>),
        written: bool,
    ) {
        let (frame, colours) = (self.tiling.frame, self.tiling.shape.lanes);
        let (len, stored) =
            (self.tiling.elements_moved() / colours, pixels.map_or(colours, Pixels::stored));
        let unit = if spread == Spread::Pixel { stored } else { 1 };
        let axes = axes.map(|axis| Axis { stride: axis.stride / unit, ..axis });
        let mut addressing =
            Frame { first: frame.first / colours, ..Frame::flat(len) }.addressing(axes);
        addressing.terms.iter_mut().for_each(|term| term.coordinate = VECTOR);
        addressing.base =
            addressing.base.wrapping_add_signed(location.origin.cast_signed() / unit.cast_signed());
        if spread != Spread::Pixel {
            addressing.terms.push(Term {
                coordinate: SAMPLE,
                start: 0,
                divisor: 1,
                first: 0,
                size: 0,
                stride: channel,
            });
        }
        self.bytes_moved += len * stored * location.format.size();
        self.add(role, Some(location), spread, addressing, unit, written);
        self.operands.last_mut().expect("it was just added").pixels = pixels;
    }

    /// A small array, with an element for each place along `axes`.
    pub fn array(
        &mut self,
        role: Role,
        location: Location,
        axes: impl IntoIterator<Item = Axis>,
        written: bool,
    ) {
        let shape = self.tiling.shape;
        let addressing = self.addressing(&location, axes);
        let (spread, elements) = match addressing.spread(shape.lanes, shape.ragged) {
            Spread::Contiguous if location.format == Format::Record => (Spread::Gather, 1),
            Spread::Contiguous => (Spread::Contiguous, shape.quad_lanes()),
            other => (other, 1),
        };
        self.add(role, Some(location), spread, addressing, elements, written);
    }

    /// An array that the kernel indexes itself, and writes `elements` at a time.
    pub fn list(&mut self, role: Role, location: Location, elements: usize) {
        let addressing = Addressing { base: location.origin, terms: Vec::new() };
        self.add(role, Some(location), Spread::Splat, addressing, elements, true);
    }

    /// Each element's place along the axis that has a stride, which needs no array.
    pub fn position(&mut self, first: usize, axes: impl IntoIterator<Item = Axis>) {
        let Tiling { frame, shape, .. } = self.tiling;
        let mut addressing = frame.addressing(axes);
        addressing.base += first;
        let is_splat = addressing.spread(shape.lanes, shape.ragged) == Spread::Splat;
        let spread = if is_splat { Spread::Splat } else { Spread::Gather };
        self.add(Role::Position, None, spread, addressing, 1, false);
    }

    fn addressing(&self, location: &Location, axes: impl IntoIterator<Item = Axis>) -> Addressing {
        let addressing = self.tiling.frame.addressing(axes);
        Addressing { base: addressing.base.wrapping_add(location.origin), ..addressing }
    }

    fn add(
        &mut self,
        role: Role,
        location: Option<Location>,
        spread: Spread,
        addressing: Addressing,
        elements: usize,
        written: bool,
    ) {
        let Tiling { shape, sizes, .. } = self.tiling;
        let varies = match self.stage {
            Stage::Normalize if self.flags.has(Flag::Pixels) => {
                addressing.varies(COLUMN, shape.lanes)
            }
            Stage::Normalize => addressing.varies(COLUMN, sizes.interleave * shape.lanes),
            _ => addressing.varies(if shape.columns { ROW } else { COLUMN }, 1),
        };
        let terms = addressing.terms.iter().map(|&term| self.term_use(term)).collect();
        let format = location.as_ref().map_or(Format::Float(DType::F32), |at| at.format);
        self.bases[role as usize] = addressing.base as u32;
        // Most tensors do, and that saves an addition for each vector. Small arrays may lie anywhere.
        let starts_at_zero = spread == Spread::Dense && addressing.base == 0;
        let width = elements * format.size();
        let atomic =
            role == Role::Mailbox || (written && width < 4 && !self.flags.has(Flag::OwnsWords));
        self.operands.push(OperandUse {
            role,
            format,
            spread,
            pixels: None,
            terms,
            width,
            starts_at_zero,
            varies,
            written,
            atomic,
        });
        self.arrays.push(location.map(|location| location.array));
    }

    /// Operands share equal terms, so that the compiler sees that they can share the arithmetic.
    fn term_use(&mut self, term: Term) -> TermUse {
        let index = self.terms.iter().position(|&other| other == term).unwrap_or_else(|| {
            self.terms.push(term);
            self.terms.len() - 1
        });
        TermUse {
            index: index as u8,
            coordinate: term.coordinate,
            divides: term.divisor > 1,
            wraps: term.size > 0,
            scales: term.stride != 1,
        }
    }

    pub fn finish(mut self, target: &Target) -> Step {
        self.flag(Flag::Folds, self.folds());
        let Self { stage, tiling: Tiling { frame, shape, sizes, .. }, flags, operands, .. } = self;
        let reach = if stage == Stage::Merge { 1 } else { target.subgroup_size };
        let shuffles = (reach / shape.spacing()).clamp(1, shape.team).ilog2();
        let extents = [frame.rows, frame.length];
        Step {
            kernel: Arc::new(Kernel { stage, shape, flags, shuffles, operands }),
            arrays: self.arrays,
            uniform: uniform::encode(self.numbers, extents, sizes, &self.bases, &self.terms),
            grid: uniform::grid(sizes.workgroups),
            bytes_moved: self.bytes_moved,
        }
    }
}
