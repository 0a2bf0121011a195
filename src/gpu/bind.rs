//! Turns a plan's dispatches and the caller's buffers into pipelines and bind groups.

use std::num::NonZeroU64;

use crate::plan::{Array, Dispatch, Placement, Plan};
use crate::{BufferRange, Buffers, GpuNorm, Result};

/// A plan bound to its buffers, ready to be recorded any number of times.
///
/// Recording never submits, polls, allocates GPU memory or compiles.
#[derive(Clone, Debug)]
pub struct Bound {
    pub(crate) dispatches: Vec<BoundDispatch>,
}

#[derive(Clone, Debug)]
pub(crate) struct BoundDispatch {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    grid: [u32; 2],
}

impl Bound {
    /// Records the layer as a compute pass of its own.
    pub fn record(&self, encoder: &mut wgpu::CommandEncoder) {
        let descriptor =
            wgpu::ComputePassDescriptor { label: Some("gpunorm"), timestamp_writes: None };
        self.record_in_pass(&mut encoder.begin_compute_pass(&descriptor));
    }

    /// Records the layer into an open pass. It changes the pass's pipeline and bind group 0, so set
    /// those again before your next dispatch.
    pub fn record_in_pass(&self, pass: &mut wgpu::ComputePass<'_>) {
        for BoundDispatch { pipeline, bind_group, grid: [x, y] } in &self.dispatches {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bind_group, &[]);
            pass.dispatch_workgroups(*x, *y, 1);
        }
    }
}

/// A place in a buffer.
pub(crate) type At<'a> = (&'a wgpu::Buffer, u64);

impl GpuNorm {
    /// Compiles a plan's pipelines now, so that [`bind`](Self::bind) finds them ready.
    ///
    /// This covers operands in buffers of their own. Working in place, sharing a buffer and ending
    /// inside 16 bytes each have their own variants; to warm those up, bind once.
    ///
    /// # Errors
    /// [`Error::Limits`](crate::Error::Limits) if the plan was made for a more capable device, or an error of the device.
    pub fn warm_up(&self, plan: &Plan) -> Result<()> {
        plan.target.check_within(&self.shared.capabilities)?;
        self.guarded(|| {
            for dispatch in &plan.dispatches {
                self.shared.pipelines.get(self.device(), &dispatch.variant_with(|operand| operand));
            }
            Ok(())
        })
    }

    /// Binds a plan to its buffers, compiling whatever has not been compiled yet.
    ///
    /// ```
    /// use gpunorm::{Buffers, DType, GpuNorm, Layer, Pass, TensorDesc, wgpu};
    ///
    /// let gpu = GpuNorm::new()?;
    /// let tensor = TensorDesc::nhwc(DType::F16, [1, 64, 64, 32]);
    /// let image = gpu.device().create_buffer(&wgpu::BufferDescriptor {
    ///     label: Some("image"),
    ///     size: tensor.buffer_size(),
    ///     usage: wgpu::BufferUsages::STORAGE,
    ///     mapped_at_creation: false,
    /// });
    /// let plan = gpu.plan(&Layer::instance(), &tensor, Pass::Forward)?;
    /// let layer = gpu.bind(&plan, &Buffers::in_place(&image))?;
    ///
    /// // On every frame:
    /// let mut encoder = gpu.device().create_command_encoder(&Default::default());
    /// layer.record(&mut encoder);
    /// gpu.queue().submit([encoder.finish()]);
    /// # Ok::<(), gpunorm::Error>(())
    /// ```
    ///
    /// # Errors
    /// A missing or unused operand, a missing usage flag, a short buffer, a misaligned offset, an
    /// overlap, a buffer of another device, or an error of the device.
    pub fn bind(&self, plan: &Plan, buffers: &Buffers) -> Result<Bound> {
        plan.target.check_within(&self.shared.capabilities)?;
        buffers.check(plan)?;
        self.guarded(|| {
            let own = |label, array, contents: &[u8]| {
                let (usage, bytes) = (wgpu::BufferUsages::STORAGE, plan.bytes_of(&array));
                let create = || self.filled_buffer(label, usage, bytes, contents);
                plan.binds(&array).then(|| Ok(BufferRange::from(&create()?))).transpose()
            };
            let contents = plan.constants.contents(&plan.problem);
            let constants =
                own("gpunorm constants", Array::Constants, bytemuck::cast_slice(&contents))?;
            let scratch = match &buffers.scratch {
                Some(lent) => Some(lent.clone()),
                None => own("gpunorm scratch", Array::Scratch, &[])?,
            };
            let (jobs, offsets) = self.job_bytes(plan);
            let jobs =
                self.filled_buffer("gpunorm jobs", wgpu::BufferUsages::UNIFORM, jobs.len(), &jobs)?;

            let locate = |array: &Array| {
                let (range, start) = match array {
                    Array::Operand(window) => {
                        (buffers.ranges.get(window.operand), window.bytes.start)
                    }
                    Array::Constants => (constants.as_ref(), 0),
                    Array::Scratch => (scratch.as_ref(), 0),
                };
                let range = range.expect("every array of the plan was checked or made");
                (&range.buffer, range.offset + start as u64)
            };
            let bind =
                |(dispatch, offset)| self.bind_dispatch(plan, dispatch, (&jobs, offset), locate);
            Ok(Bound { dispatches: plan.dispatches.iter().zip(offsets).map(bind).collect() })
        })
    }

    /// The contents of a uniform buffer for a plan, and where each dispatch's block starts.
    pub(crate) fn job_bytes(&self, plan: &Plan) -> (Vec<u8>, Vec<u64>) {
        let alignment = self.shared.capabilities.limits.min_uniform_buffer_offset_alignment;
        let (mut bytes, mut offsets) = (Vec::new(), Vec::new());
        for dispatch in &plan.dispatches {
            bytes.resize(bytes.len().next_multiple_of(alignment as usize), 0);
            offsets.push(bytes.len() as u64);
            bytes.extend_from_slice(bytemuck::cast_slice(&dispatch.uniform));
        }
        (bytes, offsets)
    }

    /// `locate` says where an array starts.
    pub(crate) fn bind_dispatch<'a>(
        &self,
        plan: &Plan,
        dispatch: &Dispatch,
        job: At<'a>,
        locate: impl Fn(&Array) -> At<'a>,
    ) -> BoundDispatch {
        let place = |array: &Array| {
            let (buffer, offset) = locate(array);
            Placement { buffer, offset, bytes: plan.bytes_of(array), room: buffer.size() - offset }
        };
        let places: Vec<_> =
            dispatch.arrays.iter().map(|array| array.as_ref().map(place)).collect();
        let variant = dispatch.variant(&places);

        let entry = |binding, (buffer, offset): At<'a>, bytes: usize| {
            let range = wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(bytes as u64) };
            wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
        };
        let mut entries = vec![entry(0, job, size_of_val(&dispatch.uniform[..]))];
        entries.extend(variant.owned_bindings().filter_map(|(index, binding)| {
            let Placement { buffer, offset, bytes, .. } = places[index]?;
            Some(entry(
                binding.owner.binding(),
                (buffer, offset),
                bytes.next_multiple_of(binding.cell.bytes()),
            ))
        }));
        let pipeline = self.shared.pipelines.get(self.device(), &variant);
        let bind_group = self.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(dispatch.kernel.stage.name()),
            layout: &pipeline.layout,
            entries: &entries,
        });
        BoundDispatch { pipeline: pipeline.pipeline, bind_group, grid: dispatch.grid }
    }
}
