//! The arrays of one pass, in GPU buffers, and the checks on them.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Access;
use crate::operand::OperandMap;
use crate::pixels::Pixels;
use crate::plan::{Plan, VECTOR_BYTES, is_bound_as_chunk};
use crate::{Aliasing, Error, GpuNorm, Operand, OperandDesc, Result, TextureRange};

/// A buffer or part of one. `&wgpu::Buffer` and `wgpu::BufferSlice` convert to it.
///
/// The buffer must have been made on the context's device, with `BufferUsages::STORAGE`. A slice must start at a multiple of 16 and of the
/// device's `min_storage_buffer_offset_alignment`; 256 suits every device.
#[derive(Clone, Debug)]
pub struct BufferRange {
    pub(crate) buffer: wgpu::Buffer,
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

impl From<&wgpu::Buffer> for BufferRange {
    fn from(buffer: &wgpu::Buffer) -> Self {
        Self { buffer: buffer.clone(), offset: 0, size: buffer.size() }
    }
}

impl From<wgpu::BufferSlice<'_>> for BufferRange {
    fn from(slice: wgpu::BufferSlice<'_>) -> Self {
        Self { buffer: slice.buffer().clone(), offset: slice.offset(), size: slice.size() }
    }
}

impl BufferRange {
    /// Fails unless the range has this usage, is aligned, and has `bytes` bytes in whole words.
    pub(crate) fn check(
        &self,
        operand: Operand,
        usage: wgpu::BufferUsages,
        alignment: u64,
        bytes: u64,
    ) -> Result<()> {
        let (offset, words) = (self.offset, bytes.next_multiple_of(4));
        if !self.buffer.usage().contains(usage) {
            Err(Error::BufferUsage { operand, usage })
        } else if !offset.is_multiple_of(alignment) {
            Err(Error::Misaligned { operand, offset, alignment })
        } else if self.size < bytes || self.buffer.size() - offset < words {
            Err(Error::BufferTooShort { operand, expected: words, actual: self.size })
        } else {
            Ok(())
        }
    }
}

/// A buffer or a texture, or a part of one. Whatever converts to a [`BufferRange`] or a [`TextureRange`]
/// converts to it.
#[derive(Clone, Debug)]
pub enum Resource {
    /// For any operand that is not described as a texture.
    Buffer(BufferRange),
    /// For the input or the output, if the [`TensorDesc`](crate::TensorDesc) says so.
    Texture(TextureRange),
}

impl<B: Into<BufferRange>> From<B> for Resource {
    fn from(buffer: B) -> Self {
        Self::Buffer(buffer.into())
    }
}

macro_rules! from_textures {
    ($($type:ty),*) => {$(
        impl From<$type> for Resource {
            fn from(texture: $type) -> Self {
                Self::Texture(texture.into())
            }
        }
    )*};
}

from_textures!(TextureRange, &wgpu::Texture, &wgpu::TextureView);

/// The arrays of one pass, in GPU buffers and textures. Give exactly those that the layer and the
/// [`Pass`](crate::Pass) need.
///
/// Any of them may be disjoint parts of one buffer. To work in place, give the output the same
/// range as the input, the addend or the residual, or the sum the same as the addend or the input. Backward,
/// `grad_input` and `grad_addend` may overwrite `grad_output` and `grad_sum`. Any other overlap in a buffer
/// that is written is an error.
///
/// ```
/// # use gpunorm::*;
/// let gpu = GpuNorm::new()?;
/// let arena = gpu.device().create_buffer(&wgpu::BufferDescriptor {
///     label: Some("arena"),
///     size: 4096,
///     usage: wgpu::BufferUsages::STORAGE,
///     mapped_at_creation: false,
/// });
/// let layer = Layer::rms(-1).scale(Param::Buffer(DType::F16));
/// let plan = gpu.plan(&layer, &TensorDesc::nchw(DType::F16, [4, 128]), Pass::Forward)?;
/// let [x, y, scale] = [0, 1024, 2048].map(|start| arena.slice(start..));
/// let bound = gpu.bind(&plan, &Buffers::new(x).output(y).scale(scale))?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Buffers {
    ranges: OperandMap<BufferRange>,
    textures: Vec<(Operand, TextureRange)>,
    scratch: Option<BufferRange>,
}

/// For code that goes by [`Plan::operands`].
impl<B: Into<Resource>> FromIterator<(Operand, B)> for Buffers {
    fn from_iter<I: IntoIterator<Item = (Operand, B)>>(all: I) -> Self {
        all.into_iter()
            .fold(Self::none(), |buffers, (operand, buffer)| buffers.with(operand, buffer))
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $operand:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(self, buffer: impl Into<Resource>) -> Self {
            self.with(Operand::$operand, buffer)
        }
    )*};
}

impl Buffers {
    fn none() -> Self {
        Self { ranges: OperandMap::default(), textures: Vec::new(), scratch: None }
    }

    /// Starts with the input.
    pub fn new(input: impl Into<Resource>) -> Self {
        Self::none().with(Operand::Input, input)
    }

    /// Starts with a buffer that is both the input and the output.
    pub fn in_place(tensor: impl Into<BufferRange>) -> Self {
        let tensor = tensor.into();
        Self::new(tensor.clone()).output(tensor)
    }

    /// Gives any operand.
    #[inline]
    pub fn with(mut self, operand: Operand, buffer: impl Into<Resource>) -> Self {
        self.textures.retain(|texture| texture.0 != operand);
        match (operand, buffer.into()) {
            (_, Resource::Texture(texture)) => self.textures.push((operand, texture)),
            (Operand::Scratch, Resource::Buffer(range)) => self.scratch = Some(range),
            (_, Resource::Buffer(range)) => self.ranges.insert(operand, range),
        }
        self
    }

    /// The statistics that a layer with [`style`](crate::Layer::style) takes its means and spreads from.
    pub fn style(self, statistics: impl Into<BufferRange>) -> Self {
        let statistics = statistics.into();
        self.scale(statistics.clone()).bias(statistics)
    }

    setters! {
        /// Where the result goes.
        output: Output,
        /// What a layer with [`residual`](crate::Layer::residual) adds.
        residual: Residual,
        /// The scale, if it is a [`Param::Buffer`](crate::Param::Buffer) or its per-sample twin.
        scale: Scale,
        /// The bias, if it is a [`Param::Buffer`](crate::Param::Buffer) or its per-sample twin.
        bias: Bias,
        /// Batch norm's mean, if it is a [`Param::Buffer`](crate::Param::Buffer).
        mean: Mean,
        /// Batch norm's variance, if it is a [`Param::Buffer`](crate::Param::Buffer).
        var: Var,
        /// The valid lengths, if they are [`Lengths::Buffer`](crate::Lengths::Buffer).
        lengths: Lengths,
        /// The [`Moments`](crate::Moments) that the pass writes or reads: 16 bytes times
        /// [`statistics_len`](crate::Layer::statistics_len).
        statistics: Statistics,
        /// The [`GradientSums`](crate::GradientSums) that the pass writes or reads, as many and as large
        /// as the statistics.
        gradient_sums: GradientSums,
        /// The gradient of the output.
        grad_output: GradOutput,
        /// Where the input's gradient goes.
        grad_input: GradInput,
        /// Where the residual's gradient goes.
        grad_residual: GradResidual,
        /// Where the scale's gradient goes, in `f32`.
        grad_scale: GradScale,
        /// Where the bias's gradient goes, in `f32`.
        grad_bias: GradBias,
        /// What a layer with [`addend`](crate::Layer::addend) adds.
        addend: Addend,
        /// Where a layer with [`sum`](crate::Layer::sum) writes it.
        sum: Sum,
        /// The [`broadcast_addend`](crate::Layer::broadcast_addend), if it is a
        /// [`Param::Buffer`](crate::Param::Buffer).
        broadcast_addend: BroadcastAddend,
        /// The gradient of the sum.
        grad_sum: GradSum,
        /// Where the addend's gradient goes.
        grad_addend: GradAddend,
        /// Where the broadcast addend's gradient goes, in `f32`.
        grad_broadcast_addend: GradBroadcastAddend,
        /// Lends [`Plan::scratch_size`] bytes, to be used instead of the context's. Nothing is kept in
        /// them between runs, so layers can share them.
        scratch: Scratch,
    }

    /// The statistics that a layer with [`running`](crate::Layer::running) updates: one `f32` per
    /// channel in each.
    pub fn running(self, mean: impl Into<BufferRange>, var: impl Into<BufferRange>) -> Self {
        self.with(Operand::RunningMean, mean).with(Operand::RunningVar, var)
    }

    pub(super) fn range(&self, operand: Operand) -> Option<&BufferRange> {
        if operand == Operand::Scratch { self.scratch.as_ref() } else { self.ranges.get(operand) }
    }

    pub(super) fn views(
        &self,
        gpu: &GpuNorm,
        aliasing: &Aliasing,
    ) -> Result<Vec<(Operand, wgpu::TextureView)>> {
        let view = |(operand, texture): &(_, TextureRange)| {
            gpu.guarded(|| Ok((*operand, texture.view(aliasing.layer_of(*operand).is_some()))))
        };
        self.textures.iter().map(view).collect()
    }

    /// Also fails if an operand that must be a texture is not one.
    fn check_textures(&self, gpu: &GpuNorm, plan: &Plan) -> Result<Aliasing> {
        let is_gl = gpu.device().adapter_info().backend == wgpu::Backend::Gl;
        let (problem, mut aliasing) = (&plan.problem, Aliasing::default());
        let is_misplaced = |desc: &&OperandDesc| {
            desc.texture_format().is_some() && self.ranges.contains(desc.operand)
        };
        if let Some(desc) = plan.operands().find(is_misplaced) {
            let reason = "is described as a texture, but was given a buffer; `TensorDesc::pixels` describes an image in one";
            return Err(Error::Unsupported { operand: desc.operand, reason });
        }
        for &(operand, ref texture) in &self.textures {
            let pixels = problem.needs.get(operand).ok_or(Error::Unused(operand))?.pixels;
            let (Some(pixels @ Pixels { is_texture: true, .. }), Some(width)) =
                (pixels, problem.image_width)
            else {
                let reason =
                    "was given a texture, but is not described as one; see `TensorDesc::texture`";
                return Err(Error::Unsupported { operand, reason });
            };
            texture.check(operand, pixels, [width, problem.geometry.size.outer / width], is_gl)?;
            if let Some(layer) =
                texture.layer_on_gl().filter(|_| is_gl && operand == Operand::Input)
            {
                aliasing = aliasing.input_layer(layer);
            }
        }
        if let [(_, first), (_, second)] = &self.textures[..] {
            first.check_apart(second, is_gl)?;
        }
        Ok(aliasing)
    }

    /// Fails unless the plan can run on these buffers, and says how they lie.
    pub(super) fn check(&self, gpu: &GpuNorm, plan: &Plan) -> Result<Aliasing> {
        let (mut aliasing, mut keys) = (Aliasing::default(), self.ranges.keys);
        if plan.problem.image_width.is_some() || !self.textures.is_empty() {
            aliasing = self.check_textures(gpu, plan)?;
            self.textures.iter().for_each(|texture| keys.insert(texture.0));
        }
        plan.problem.check_given(keys)?;
        let alignment = plan.target.alignment() as u64;
        let given = self.ranges.iter().map(|(operand, range)| {
            let desc = plan.problem.need(operand);
            let first = if is_bound_as_chunk(&plan.problem, desc, &plan.target) {
                0
            } else {
                desc.view.offset
            };
            let bytes = (first * desc.element_size()) as u64..desc.bytes() as u64;
            Claim { operand: desc.operand, range, bytes, written: desc.access != Access::Read }
        });
        let lent = self.scratch.iter().map(|range| Claim {
            operand: Operand::Scratch,
            range,
            bytes: 0..plan.scratch_size(),
            written: true,
        });
        let claims: SmallVec<_, 8> = given.chain(lent).collect();

        for Claim { operand, range, bytes, .. } in &claims {
            range.check(*operand, wgpu::BufferUsages::STORAGE, alignment, bytes.end)?;
            if range.buffer.size() - range.offset < bytes.end.next_multiple_of(VECTOR_BYTES as u64)
            {
                aliasing = aliasing.unpadded(*operand);
            }
        }
        for (index, first) in claims.iter().enumerate() {
            let in_same_buffer = |claim: &&Claim| claim.range.buffer == first.range.buffer;
            for second in claims[index + 1..].iter().filter(in_same_buffer) {
                // A buffer that is only read may be bound any number of times.
                if !claims.iter().filter(in_same_buffer).any(|claim| claim.written) {
                    break;
                }
                let (a, b) = (first.operand, second.operand);
                aliasing = if first.overlaps(second, alignment) {
                    first.check_shares(second, plan).map(|()| aliasing.same_array(a, b))?
                } else {
                    aliasing.same_buffer(a, b)
                };
            }
        }
        Ok(aliasing)
    }
}

/// The bytes of a range that an operand takes up.
struct Claim<'a> {
    operand: Operand,
    range: &'a BufferRange,
    bytes: Range<u64>,
    written: bool,
}

impl Claim<'_> {
    /// Whether their bindings could overlap, which browsers refuse if they are writable.
    fn overlaps(&self, other: &Self, alignment: u64) -> bool {
        let [a, b] = [self, other].map(|Self { range, bytes, .. }| {
            range.offset + bytes.start / alignment * alignment
                ..range.offset + bytes.end.next_multiple_of(VECTOR_BYTES as u64)
        });
        a.start.max(b.start) < a.end.min(b.end)
    }

    /// Fails unless the two are the same array, and each element is read before it is written.
    fn check_shares(&self, later: &Self, plan: &Plan) -> Result<()> {
        let overlap = Err(Error::Overlap(self.operand, later.operand));
        let descs = [self, later].map(|claim| plan.problem.needs.get(claim.operand));
        let ([Some(first), Some(second)], true) = (descs, self.range.offset == later.range.offset)
        else {
            return overlap;
        };
        let is_chunk = |desc| is_bound_as_chunk(&plan.problem, desc, &plan.target);
        let is_alike = (first.view, first.element_size()) == (second.view, second.element_size());
        match (self.written, later.written) {
            (true, _) => first.check_overwrites(second),
            (_, true) => second.check_overwrites(first),
            _ if is_alike || (is_chunk(first) && is_chunk(second)) => Ok(()),
            _ => overlap,
        }
    }
}
