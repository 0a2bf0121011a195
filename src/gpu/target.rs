//! What a plan is made for.

use super::job::Job;
use crate::{Error, Result};

/// How a layer's three stages are dispatched. Every strategy gives the right answer.
///
/// ```
/// # use gpunorm::*;
/// let gpu = GpuNorm::new()?.with_strategy(Strategy::Fused);
/// let runs = |shape| gpu.plan(&Layer::instance(), &TensorDesc::nchw(DType::F32, shape), Pass::Forward);
/// assert_eq!(runs([1, 64, 32, 32])?.strategy(), Strategy::Fused);
/// assert_eq!(runs([1, 3, 1080, 1920])?.strategy(), Strategy::Split);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Fused where the sets fit on chip and there are enough of them to fill the GPU, or the tensor
    /// is small. Otherwise split, as is all but the smallest on a software adapter. It depends only
    /// on the descriptions and the adapter.
    #[default]
    Auto,
    /// `compute_mean_var`, a merge, and a normalize pass: two reads and one write.
    Split,
    /// One dispatch with one read and one write. Falls back to split where a set does not fit on
    /// chip.
    Fused,
    /// Like `Auto`, but a forward pass on a hardware GPU also takes one read and one write for
    /// contiguous sets of up to 16 MiB, which several workgroups hold between them. Such a plan
    /// cannot be bound in place.
    Cooperative,
}

impl std::fmt::Display for Strategy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Split => "split",
            Self::Fused => "fused",
            Self::Cooperative => "cooperative",
        })
    }
}

/// All that the planner knows of a device, so that [`Plan::new`](crate::Plan::new) needs none. The
/// default is a GPU with WebGPU's default limits.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// The limits to stay within.
    pub limits: wgpu::Limits,
    /// Whether kernels may use subgroup operations. The results have the same bits either way.
    #[doc(hidden)]
    pub subgroups: bool,
    /// Whether the device is a CPU, such as lavapipe, which wants few invocations that do much.
    #[doc(hidden)]
    pub software: bool,
    /// The strategy to ask for.
    pub strategy: Strategy,
}

/// Bytes in a unit of a tensor, and in an entry of the table.
pub(crate) const UNIT: usize = 16;

/// The most workgroups along one dimension of a grid.
pub(crate) const GRID_SIDE: u32 = 1 << 15;

/// naga's HLSL does not supply subgroup builtins that are members of a struct, as ours are.
pub(super) fn useful_features(backend: wgpu::Backend) -> wgpu::Features {
    if backend == wgpu::Backend::Dx12 { wgpu::Features::empty() } else { wgpu::Features::SUBGROUP }
}

impl Target {
    pub(crate) fn of(device: &wgpu::Device) -> Self {
        let info = device.adapter_info();
        Self {
            limits: device.limits(),
            subgroups: device.features().intersects(useful_features(info.backend)),
            software: info.device_type == wgpu::DeviceType::Cpu,
            strategy: Strategy::Auto,
        }
    }

    /// Invocations in every workgroup: 64 or 256.
    pub(crate) fn workgroup(&self) -> usize {
        // Software is faster with few invocations, but a fused kernel holds more with many.
        let wants_many = !self.software || self.strategy == Strategy::Fused;
        if wants_many && self.allows_workgroup(256) { 256 } else { 64 }
    }

    fn allows_workgroup(&self, size: u32) -> bool {
        let limits = &self.limits;
        // Kernels keep up to three summaries per invocation in workgroup memory.
        size <= limits
            .max_compute_invocations_per_workgroup
            .min(limits.max_compute_workgroup_size_x)
            && size * 3 * UNIT as u32 <= limits.max_compute_workgroup_storage_size
    }

    /// What every binding's offset is a multiple of.
    pub(crate) fn alignment(&self) -> usize {
        UNIT.max(self.limits.min_storage_buffer_offset_alignment as usize)
    }

    /// The most bytes in one binding. The cap keeps every index within 31 bits.
    pub(crate) fn binding_bytes(&self) -> usize {
        let limits = &self.limits;
        let bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        bytes.min(1 << 30) as usize / UNIT * UNIT
    }

    pub(crate) fn storage_buffers(&self) -> usize {
        self.limits.max_storage_buffers_per_shader_stage as usize
    }

    pub(crate) fn check_minimum(&self) -> Result<()> {
        let limits = &self.limits;
        let lack = if !self.allows_workgroup(64) {
            "workgroups of 64 invocations with 3 KiB of memory are needed"
        } else if self.storage_buffers() < 4 {
            "4 storage buffers are needed"
        } else if self.binding_bytes() < 16 * self.alignment() {
            "storage bindings are too small"
        } else if limits.max_compute_workgroups_per_dimension < GRID_SIDE {
            "32768 workgroups per dimension are needed"
        } else if limits.max_uniform_buffer_binding_size < size_of::<Job>() as u64 {
            "uniform bindings of 1 KiB are needed"
        } else {
            return Ok(());
        };
        Err(Error::Limits(lack))
    }

    /// Fails unless whatever is planned for `self` runs on `device`.
    pub(crate) fn check_within(&self, device: &Self) -> Result<()> {
        let fits = device.allows_workgroup(self.workgroup() as u32)
            && (device.subgroups || !self.subgroups)
            && self.alignment().is_multiple_of(device.alignment())
            && self.binding_bytes() <= device.binding_bytes()
            && self.storage_buffers().min(8) <= device.storage_buffers();
        if fits {
            Ok(())
        } else {
            Err(Error::Limits("the target asks for more than the device has"))
        }
    }
}
