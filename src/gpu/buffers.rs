//! The arrays of one pass, in GPU buffers, and the checks on them.

use std::ops::Range;

use crate::pass::OperandMap;
use crate::plan::{Plan, VECTOR_BYTES};
use crate::problem::Access;
use crate::{Error, Operand, Result, Strategy};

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

/// The arrays of one pass, in GPU buffers. Give exactly those that the layer and the
/// [`Pass`](crate::Pass) need.
///
/// Any of them may be disjoint parts of one buffer. To work in place, give the output the same
/// range as the input or the residual, or `grad_input` the same as `grad_output`. Any other overlap
/// in a buffer that is written is an error.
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
    pub(crate) ranges: OperandMap<BufferRange>,
    pub(crate) scratch: Option<BufferRange>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $operand:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, buffer: impl Into<BufferRange>) -> Self {
            self.ranges.insert(Operand::$operand, buffer.into());
            self
        }
    )*};
}

impl Buffers {
    /// Starts with the input.
    pub fn new(input: impl Into<BufferRange>) -> Self {
        let mut ranges = OperandMap::default();
        ranges.insert(Operand::Input, input.into());
        Self { ranges, scratch: None }
    }

    /// Starts with a buffer that is both the input and the output.
    pub fn in_place(tensor: impl Into<BufferRange>) -> Self {
        let tensor = tensor.into();
        Self::new(tensor.clone()).output(tensor)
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
        /// Where the scale's gradient goes, in `f32`. It is overwritten, not added to.
        grad_scale: GradScale,
        /// Where the bias's gradient goes, in `f32`. It is overwritten, not added to.
        grad_bias: GradBias,
    }

    /// The statistics that a layer with [`running`](crate::Layer::running) updates: one `f32` per
    /// channel in each.
    pub fn running(mut self, mean: impl Into<BufferRange>, var: impl Into<BufferRange>) -> Self {
        self.ranges.insert(Operand::RunningMean, mean.into());
        self.ranges.insert(Operand::RunningVar, var.into());
        self
    }

    /// Lends [`Plan::scratch_size`] bytes, so that binding allocates none. Nothing is kept in them
    /// between runs, so layers can share them.
    pub fn scratch(self, buffer: impl Into<BufferRange>) -> Self {
        Self { scratch: Some(buffer.into()), ..self }
    }

    pub(crate) fn check(&self, plan: &Plan) -> Result<()> {
        let problem = &plan.problem;
        problem.check_given(&self.ranges)?;
        let alignment = plan.target.alignment() as u64;
        let mut claims = Vec::new();
        for (operand, range) in
            self.ranges.iter().chain(self.scratch.iter().map(|range| (Operand::Scratch, range)))
        {
            let (bytes, written) =
                problem.needs.get(operand).map_or((0..plan.scratch_size(), true), |need| {
                    let size = need.element_size as u64;
                    (
                        need.view.offset as u64 * size..need.view.span as u64 * size,
                        need.access != Access::Read,
                    )
                });
            range.check(operand, wgpu::BufferUsages::STORAGE, alignment, bytes.end)?;
            // Bindings cover these bytes, and browsers refuse writable bindings that overlap.
            let bytes = range.offset + bytes.start / alignment * alignment
                ..range.offset + bytes.end.next_multiple_of(VECTOR_BYTES as u64);
            claims.push(Claim { operand, buffer: &range.buffer, bytes, written });
        }
        for (index, first) in claims.iter().enumerate() {
            let buffer_is_written =
                claims.iter().any(|claim| claim.written && claim.buffer == first.buffer);
            for second in &claims[index + 1..] {
                if buffer_is_written && first.overlaps(second) && !first.may_share(second, plan) {
                    return Err(Error::Overlap(first.operand, second.operand));
                }
            }
        }
        Ok(())
    }
}

struct Claim<'a> {
    operand: Operand,
    buffer: &'a wgpu::Buffer,
    bytes: Range<u64>,
    written: bool,
}

impl Claim<'_> {
    fn overlaps(&self, other: &Self) -> bool {
        self.buffer == other.buffer
            && self.bytes.start.max(other.bytes.start) < self.bytes.end.min(other.bytes.end)
    }

    /// Whether the two are the same array, and each element is read before it is written.
    fn may_share(&self, later: &Self, plan: &Plan) -> bool {
        let harmless = match (self.operand, later.operand) {
            // A cooperating workgroup may read another's chunk at any time.
            (Operand::Input, Operand::Output) => plan
                .dispatches
                .iter()
                .all(|dispatch| dispatch.strategy() != Some(Strategy::Cooperative)),
            (Operand::Residual, Operand::Output) | (Operand::GradOutput, Operand::GradInput) => {
                true
            }
            _ => !self.written && !later.written,
        };
        let shape = |claim: &Self| {
            let need = plan.problem.need(claim.operand);
            (claim.bytes.clone(), &need.view, need.element_size)
        };
        harmless && shape(self) == shape(later)
    }
}
