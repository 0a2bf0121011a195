//! Turns a dispatch into a pipeline and a bind group, and those into commands.

use std::num::NonZeroU64;
use std::sync::Arc;

use smallvec::SmallVec;

use super::pipelines::Pipeline;
use crate::{Binding, Dispatch, GpuNorm, Result};

/// A plan bound to its buffers, ready to be recorded any number of times.
///
/// Recording never submits, polls, allocates GPU memory or compiles.
#[derive(Clone, Debug)]
pub struct Bound {
    pub(super) dispatches: SmallVec<BoundDispatch, 1>,
}

#[derive(Clone, Debug)]
pub(super) struct BoundDispatch {
    pub pipeline: Arc<Pipeline>,
    pub bind_group: wgpu::BindGroup,
    pub grid: [u32; 3],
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
        for BoundDispatch { pipeline, bind_group, grid: [x, y, z] } in &self.dispatches {
            pass.set_pipeline(&pipeline.pipeline);
            pass.set_bind_group(0, bind_group, &[]);
            pass.dispatch_workgroups(*x, *y, *z);
        }
    }
}

/// A buffer and an offset into it.
pub(super) type At<'a> = (&'a wgpu::Buffer, u64);

pub(super) fn entry(binding: u32, (buffer, offset): At<'_>, size: u64) -> wgpu::BindGroupEntry<'_> {
    let range = wgpu::BufferBinding { buffer, offset, size: NonZeroU64::new(size) };
    wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
}

/// A dispatch that lacks only its buffers.
#[derive(Debug)]
pub(super) struct Compiled {
    pipeline: Arc<Pipeline>,
    uniform_size: u64,
    bindings: Vec<Binding>,
    grid: [u32; 3],
}

impl Compiled {
    pub fn new(gpu: &GpuNorm, dispatch: Dispatch) -> Result<Self> {
        Ok(Self {
            pipeline: gpu.pipeline(&dispatch)?,
            uniform_size: dispatch.uniform.len() as u64,
            bindings: dispatch.bindings,
            grid: dispatch.grid,
        })
    }

    /// `locate` gives each binding's entry.
    pub fn bind<'a>(
        &self,
        device: &wgpu::Device,
        uniform: At<'a>,
        locate: impl Fn(&Binding) -> wgpu::BindGroupEntry<'a>,
    ) -> BoundDispatch {
        let mut entries = SmallVec::<_, 8>::new();
        entries.push(entry(0, uniform, self.uniform_size));
        entries.extend(self.bindings.iter().map(locate));
        // A label would cost a tenth of the binding, and tools show the pipeline's.
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.pipeline.layout,
            entries: &entries,
        };
        let bind_group = device.create_bind_group(&descriptor);
        BoundDispatch { pipeline: self.pipeline.clone(), bind_group, grid: self.grid }
    }
}
