//! Turns a plan's steps and the caller's buffers into pipelines and bind groups.

use std::num::NonZeroU64;

use super::job::{Job, Tiling, port};
use super::pipelines::Variant;
use super::plan::{Plan, Step, Window};
use super::shader::{Bindings, FIRST_SLOT_BINDING, MAILBOX_BINDING, TABLE_BINDING};
use super::target::UNIT;
use crate::{BufferRange, Buffers, GpuNorm, Result};

/// A plan bound to its buffers, ready to be recorded any number of times.
///
/// Recording never submits, polls, allocates GPU memory or compiles.
#[derive(Clone, Debug)]
pub struct Bound {
    pub(crate) dispatches: Vec<Dispatch>,
}

#[derive(Clone, Debug)]
pub(crate) struct Dispatch {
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
        for Dispatch { pipeline, bind_group, grid: [x, y] } in &self.dispatches {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bind_group, &[]);
            pass.dispatch_workgroups(*x, *y, 1);
        }
    }
}

/// A place in a buffer.
pub(crate) type At<'a> = (&'a wgpu::Buffer, u64);

fn binding((buffer, offset): At<'_>, bytes: usize) -> wgpu::BufferBinding<'_> {
    wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(bytes as u64) }
}

impl Step {
    /// The variant for this step if `same(a, b)` tells which ports are bound to the same bytes, and
    /// no other two bindings share a buffer.
    fn variant(&self, same: impl Fn(usize, usize) -> bool) -> Variant {
        let mut bindings = Bindings { table_writable: self.writes_table, ..Bindings::default() };
        for (port, _) in self.windows() {
            let slot = self
                .windows()
                .map(|(earlier, _)| earlier)
                .find(|&earlier| same(earlier, port))
                .unwrap_or(port);
            bindings.slots[port] = Some(slot as u8);
            bindings.writable[slot] |= port >= port::RESULT;
        }
        Variant { kernel: self.kernel, switches: self.switches, bindings }
    }

    /// The variant for this step when each operand has a buffer of its own.
    pub(crate) fn plain_variant(&self) -> Variant {
        self.variant(|a, b| self.ports[a] == self.ports[b])
    }
}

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
            for step in &plan.steps {
                self.shared.pipelines.get(self.device(), step.plain_variant());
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
    /// overlap, or an error of the device.
    pub fn bind(&self, plan: &Plan, buffers: &Buffers) -> Result<Bound> {
        plan.target.check_within(&self.shared.capabilities)?;
        buffers.check(plan)?;
        self.guarded(|| {
            let constants = plan.table.constant_words(&plan.problem);
            let constants = bytemuck::cast_slice(&constants);
            let copy_constants = buffers.scratch.as_ref().and_then(|_| plan.constants_step());
            // Lent scratch does not keep the constants, so they get a buffer of their own.
            let own_bytes = if buffers.scratch.is_some() {
                constants.len()
            } else {
                plan.table.scratch_bytes()
            };
            let own = BufferRange::from(&self.filled_buffer(
                "gpunorm scratch",
                wgpu::BufferUsages::STORAGE,
                own_bytes,
                constants,
            )?);
            let scratch = buffers.scratch.as_ref().unwrap_or(&own);

            let steps = || copy_constants.iter().chain(&plan.steps);
            let jobs = self.job_bytes(steps());
            let uniforms =
                self.filled_buffer("gpunorm jobs", wgpu::BufferUsages::UNIFORM, jobs.len(), &jobs)?;
            let dispatches = steps().enumerate().map(|(index, step)| {
                self.dispatch(
                    plan,
                    step,
                    (&uniforms, self.job_offset(index)),
                    (&scratch.buffer, scratch.offset),
                    |window| {
                        let range = buffers.ranges.get(window.operand).unwrap_or(&own);
                        (&range.buffer, range.offset + window.bytes.start as u64)
                    },
                )
            });
            Ok(Bound { dispatches: dispatches.collect() })
        })
    }

    pub(crate) fn job_offset(&self, index: usize) -> u64 {
        let alignment = self.shared.capabilities.limits.min_uniform_buffer_offset_alignment;
        (index * size_of::<Job>().next_multiple_of(alignment as usize)) as u64
    }

    /// The contents of a uniform buffer for these steps.
    pub(crate) fn job_bytes<'a>(&self, steps: impl IntoIterator<Item = &'a Step>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (index, step) in steps.into_iter().enumerate() {
            bytes.resize(self.job_offset(index) as usize, 0);
            bytes.extend_from_slice(bytemuck::bytes_of(&step.job));
        }
        bytes
    }

    /// Binds one step. `locate` says where a window starts.
    pub(crate) fn dispatch<'a>(
        &self,
        plan: &Plan,
        step: &Step,
        job: At<'a>,
        scratch: At<'a>,
        locate: impl Fn(&Window) -> At<'a>,
    ) -> Dispatch {
        let places = step
            .ports
            .each_ref()
            .map(|window| window.as_ref().map(|window| (locate(window), window.bytes.len())));
        let mut variant = step.variant(|a, b| places[a] == places[b]);
        // An array of vectors cannot reach a buffer's last, partial one.
        let is_short = |&((buffer, offset), bytes): &(At, usize)| {
            offset + bytes.next_multiple_of(UNIT) as u64 > buffer.size()
        };
        variant.kernel.by_words |= places.iter().flatten().any(is_short);
        let cell = if variant.kernel.by_words { 4 } else { UNIT };

        let results = places[port::RESULT..].iter().flatten().map(|((buffer, _), _)| *buffer);
        let written: Vec<_> = results.chain(step.writes_table.then_some(scratch.0)).collect();
        variant.bindings.table_writable = written.contains(&scratch.0);
        let mut bound = vec![
            (0, binding(job, size_of::<Job>())),
            (TABLE_BINDING, binding(scratch, plan.table.len * UNIT)),
        ];
        if step.kernel.stage.uses_mailbox() {
            let mailbox = &plan.table.mailbox;
            bound.push((
                MAILBOX_BINDING,
                binding((scratch.0, scratch.1 + mailbox.start as u64), mailbox.len()),
            ));
        }
        for (slot, place) in places.iter().enumerate() {
            if let (Some((at, bytes)), true) =
                (*place, variant.bindings.slots[slot] == Some(slot as u8))
            {
                variant.bindings.writable[slot] = written.contains(&at.0);
                bound.push((
                    FIRST_SLOT_BINDING + slot as u32,
                    binding(at, bytes.next_multiple_of(cell)),
                ));
            }
        }

        let entries = bound.into_iter().map(|(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(buffer),
        });
        let pipeline = self.shared.pipelines.get(self.device(), variant);
        let bind_group = self.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(&format!("gpunorm {}", step.kernel.stage.entry_point())),
            layout: &pipeline.layout,
            entries: &entries.collect::<Vec<_>>(),
        });
        let Tiling { workgroups, grid_width, .. } = step.job.tiling;
        let grid = [grid_width, workgroups.div_ceil(grid_width)];
        Dispatch { pipeline: pipeline.pipeline, bind_group, grid }
    }
}
