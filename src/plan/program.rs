//! A plan's dispatches as data that any executor can run.
//!
//! All that is left to choose here is how bindings are declared. wgpu refuses one buffer bound both
//! read-only and read-write, and browsers refuse writable bindings that overlap. So operands on the
//! same bytes share a binding, and every binding of a buffer that is written is writable.

use std::sync::Arc;

use smallvec::SmallVec;

use super::kernel::{Kernel, OperandUse, Role};
use super::memory::Array;
use super::step::Step;
use super::{Aliasing, Plan};
use crate::Operand;
use crate::pixels::Pixels;

/// One dispatch of a [`Plan::program`]. Everything is in bind group 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dispatch<'a> {
    /// What to compile.
    pub shader: Shader,
    /// The contents of the uniform buffer at binding 0.
    pub uniform: &'a [u8],
    /// The storage buffers and textures.
    pub bindings: Vec<Binding>,
    /// Workgroups along each dimension.
    pub grid: [u32; 3],
    /// Its share of [`Plan::bytes_moved`].
    pub bytes_moved: u64,
}

/// A storage buffer or a texture of a [`Dispatch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// Its `@binding` number.
    pub index: u32,
    /// One of [`Plan::operands`], [`Operand::Constants`] or [`Operand::Scratch`].
    pub operand: Operand,
    /// Bytes from the operand's start.
    pub offset: u64,
    /// Bytes to bind.
    pub size: u64,
    /// Whether the shader declares it `read_write`.
    pub writable: bool,
    /// Its entry in a layout. A texture has no offset or size.
    pub ty: wgpu::BindingType,
}

/// All that a shader's text depends on. It is cheap to clone, compare and hash, so it can be the key
/// of a pipeline cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub(super) kernel: Arc<Kernel>,
    /// For each of the kernel's operands, unless it needs no array.
    pub(super) declarations: SmallVec<Option<Declaration>, 12>,
}

/// What a binding is an array of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cell {
    Atomic,
    Word,
    Pair,
    Vector,
    /// A texel, or one of this layer in an array of textures.
    Texel(Option<u32>),
}

impl Cell {
    pub fn bytes(self) -> usize {
        match self {
            Self::Atomic | Self::Word => 4,
            Self::Pair => 8,
            Self::Vector | Self::Texel(_) => 16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Declaration {
    /// The first operand on these bytes, whose binding the others use.
    pub owner: Role,
    pub cell: Cell,
    pub writable: bool,
}

impl Plan {
    /// The dispatches, in order, for operands that lie as `aliasing` says.
    ///
    /// With [`constants`](Self::constants) and [`buffer_size`](Self::buffer_size), this is all that
    /// it takes to run the plan without a [`GpuNorm`](crate::GpuNorm). Nothing checks the aliasing
    /// here: [`Buffers`](crate::Buffers) says which overlaps give right results.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let tensor = TensorDesc::nchw(DType::F32, [1000, 64]);
    /// let plan = Plan::new(&Layer::rms(-1), &tensor, Pass::Forward, &Target::default())?;
    /// let [dispatch] = &plan.program(&Aliasing::in_place())[..] else { panic!() };
    /// assert_eq!((dispatch.shader.entry_point(), dispatch.bindings.len()), ("fused_rows", 1));
    /// assert!(dispatch.shader.wgsl(wgpu::Backend::Vulkan).contains("@compute"));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn program(&self, aliasing: &Aliasing) -> Vec<Dispatch<'_>> {
        let plan = if overwrites_input(aliasing) { self.in_place() } else { self };
        plan.steps.iter().map(|step| plan.dispatch(step, aliasing)).collect()
    }

    pub(crate) fn dispatch<'a>(&self, step: &'a Step, aliasing: &Aliasing) -> Dispatch<'a> {
        let range = |array: &Array| match array {
            Array::Operand(window) => (window.operand, window.bytes.start, window.bytes.len()),
            Array::Constants(bytes) => (Operand::Constants, 0, *bytes),
            Array::Scratch => (Operand::Scratch, 0, self.scratch_bytes),
            Array::Texture(operand) => (*operand, 0, 0),
        };
        let ranges: SmallVec<_, 12> =
            step.operands().map(|(used, array)| (used, range(array))).collect();
        let mut bindings = Vec::with_capacity(ranges.len());
        let mut declare =
            |used: &OperandUse, (operand, offset, mut bytes): (Operand, usize, usize)| {
                let (role, index) = (used.role, used.role.binding());
                if let Some(pixels) = used.pixels.filter(|pixels| pixels.is_texture) {
                    let (writable, layer) = (used.written, aliasing.layer_of(operand));
                    let ty = texture_type(pixels, writable, layer.is_some());
                    bindings.push(Binding { index, operand, offset: 0, size: 0, writable, ty });
                    return Declaration { owner: role, cell: Cell::Texel(layer), writable };
                }
                let (mut owner, mut widest, mut narrowest_store) = (None, 0, usize::MAX);
                let (mut is_atomic, mut writable, mut fits) = (false, false, true);
                for &(used, (other, other_offset, other_bytes)) in
                    ranges.iter().filter(|own| !own.0.is_texture())
                {
                    writable |=
                        used.written && aliasing.buffer_of(other) == aliasing.buffer_of(operand);
                    if aliasing.array_of(other) == aliasing.array_of(operand)
                        && other_offset == offset
                    {
                        bytes = bytes.max(other_bytes);
                        fits &= aliasing.is_padded(other);
                        owner = owner.or(Some(used.role));
                        widest = widest.max(used.width);
                        narrowest_store =
                            narrowest_store.min(if used.written { used.width } else { 16 });
                        is_atomic |= used.atomic;
                    }
                }
                fits |= bytes.is_multiple_of(widest);
                let cell = match widest {
                    _ if is_atomic => Cell::Atomic,
                    // A narrower store would be a part of a cell, which not all devices write alone.
                    16 if fits && narrowest_store >= 16 => Cell::Vector,
                    8 if fits && narrowest_store >= 8 => Cell::Pair,
                    _ => Cell::Word,
                };
                if owner == Some(role) {
                    let (offset, size) =
                        (offset as u64, bytes.next_multiple_of(cell.bytes()) as u64);
                    let ty = buffer_type(wgpu::BufferBindingType::Storage { read_only: !writable });
                    bindings.push(Binding { index, operand, offset, size, writable, ty });
                }
                Declaration { owner: owner.unwrap_or(role), cell, writable }
            };
        let operands = step.kernel.operands.iter().zip(&step.arrays);
        let declarations =
            operands.map(|(used, array)| Some(declare(used, range(array.as_ref()?)))).collect();
        Dispatch {
            shader: Shader { kernel: step.kernel.clone(), declarations },
            uniform: bytemuck::cast_slice(&step.uniform),
            bindings,
            grid: step.grid,
            bytes_moved: step.bytes_moved as u64,
        }
    }
}

pub(crate) fn buffer_type(ty: wgpu::BufferBindingType) -> wgpu::BindingType {
    wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None }
}

fn texture_type(pixels: Pixels, is_written: bool, is_array: bool) -> wgpu::BindingType {
    let view_dimension =
        if is_array { wgpu::TextureViewDimension::D2Array } else { wgpu::TextureViewDimension::D2 };
    if is_written {
        let (access, format) =
            (wgpu::StorageTextureAccess::WriteOnly, pixels.format().remove_srgb_suffix());
        wgpu::BindingType::StorageTexture { access, format, view_dimension }
    } else {
        let sample_type = wgpu::TextureSampleType::Float { filterable: false };
        wgpu::BindingType::Texture { sample_type, view_dimension, multisampled: false }
    }
}

/// Whether a result overwrites what the statistics are taken from.
pub(crate) fn overwrites_input(aliasing: &Aliasing) -> bool {
    let is_read = |result| {
        [Operand::Input, Operand::Addend]
            .iter()
            .any(|&read| aliasing.array_of(read) == aliasing.array_of(result))
    };
    is_read(Operand::Output) || is_read(Operand::Sum)
}
