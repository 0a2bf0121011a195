//! What a plan is made for.

use std::sync::Arc;

use super::memory::VECTOR_BYTES;
use super::{Choice, Tuning, uniform};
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
    /// is small. Otherwise split. How much fits depends on the class of device. It depends only
    /// on the descriptions and the adapter.
    #[default]
    Auto,
    /// `compute_mean_var`, a merge, and a normalize pass: two reads and one write.
    Split,
    /// One dispatch with one read and one write. Falls back to split where a set does not fit on
    /// chip.
    Fused,
    /// Like `Auto`, but a forward pass on a hardware GPU also takes one read and one write for
    /// contiguous sets of up to 16 MiB, which several workgroups hold between them. Bound in place,
    /// and on Direct3D 12, those are split.
    Cooperative,
}

impl Strategy {
    pub(crate) const ALL: [Self; 4] = [Self::Auto, Self::Split, Self::Fused, Self::Cooperative];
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
/// default is a discrete GPU with WebGPU's default limits.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Target {
    /// The limits to stay within.
    pub limits: wgpu::Limits,
    /// The least size of a subgroup, or 1 if kernels must not use subgroups.
    pub subgroup_size: usize,
    /// Whether the device can compile the cooperative kernel.
    pub cooperates: bool,
    /// How work is shared out.
    pub tuning: Tuning,
    /// The strategy to ask for.
    pub strategy: Strategy,
}

impl Default for Target {
    fn default() -> Self {
        Self {
            limits: wgpu::Limits::default(),
            subgroup_size: 1,
            cooperates: true,
            tuning: Tuning::DISCRETE,
            strategy: Strategy::Auto,
        }
    }
}

/// The feature with which kernels may use subgroups. naga's HLSL does not supply subgroup builtins
/// that are members of a struct, as ours are.
pub(crate) fn subgroup_feature(backend: wgpu::Backend) -> wgpu::Features {
    if backend == wgpu::Backend::Dx12 { wgpu::Features::empty() } else { wgpu::Features::SUBGROUP }
}

impl Target {
    /// The target for a device with these features and limits, and the preset for its class.
    pub fn of(info: &wgpu::AdapterInfo, features: wgpu::Features, limits: wgpu::Limits) -> Self {
        let has_subgroups = features.intersects(subgroup_feature(info.backend));
        Self {
            limits,
            subgroup_size: if has_subgroups { info.subgroup_min_size.max(1) as usize } else { 1 },
            // Direct3D 12 may compile with FXC, which refuses a barrier in a loop whose end is read from
            // workgroup memory.
            cooperates: info.backend != wgpu::Backend::Dx12,
            tuning: Tuning::of(info.device_type, info.vendor),
            strategy: Strategy::Auto,
        }
    }

    /// Its strategy and tuning.
    pub fn choice(&self) -> Choice {
        Choice { strategy: self.strategy, tuning: self.tuning }
    }

    /// The same device with another strategy and tuning, which is brought into range.
    #[must_use]
    pub fn with_choice(&self, Choice { strategy, tuning }: Choice) -> Self {
        Self { strategy, tuning: tuning.in_range(), ..self.clone() }
    }

    /// Invocations in most workgroups.
    pub(crate) fn workgroup(&self) -> usize {
        self.largest_workgroup(self.tuning.workgroup)
    }

    /// The largest power of two up to `wanted` that the limits allow.
    pub(crate) fn largest_workgroup(&self, wanted: usize) -> usize {
        let limits = &self.limits;
        let invocations =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        // Each invocation has a record in workgroup memory, and as much again stays free for groups.
        let by_memory = limits.max_compute_workgroup_storage_size as usize / (2 * VECTOR_BYTES);
        1 << wanted.min(invocations as usize).min(by_memory).max(1).ilog2()
    }

    /// Beyond what downlevel devices have, only large workgroups take more.
    fn workgroup_memory(&self) -> usize {
        self.limits.max_compute_workgroup_storage_size.min(16352) as usize
    }

    pub(crate) fn has_workgroup_memory(&self, records: usize) -> bool {
        records * VECTOR_BYTES <= self.workgroup_memory()
    }

    /// What every binding's offset is a multiple of.
    pub(crate) fn alignment(&self) -> usize {
        VECTOR_BYTES.max(self.limits.min_storage_buffer_offset_alignment as usize)
    }

    /// The most bytes in one binding. The cap keeps every index within 31 bits.
    pub(crate) fn binding_bytes(&self) -> usize {
        let limits = &self.limits;
        let bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        bytes.min(1 << 30) as usize / VECTOR_BYTES * VECTOR_BYTES
    }

    pub(crate) fn storage_buffers(&self) -> usize {
        self.limits.max_storage_buffers_per_shader_stage as usize
    }

    /// A copy that plans can be made for and can share.
    pub(crate) fn checked(&self) -> Result<Arc<Self>> {
        let limits = &self.limits;
        let lack = if self.largest_workgroup(64) < 64 {
            "workgroups of 64 invocations with 2 KiB of memory are needed"
        } else if self.storage_buffers() < 4 {
            "4 storage buffers are needed"
        } else if self.binding_bytes() < 16 * self.alignment() {
            "storage bindings are too small"
        } else if (limits.max_compute_workgroups_per_dimension as usize) < uniform::GRID_SIDE {
            "32768 workgroups per dimension are needed"
        } else if limits.max_uniform_buffer_binding_size < uniform::MOST_BYTES as u64 {
            "uniform bindings of 4 KiB are needed"
        } else {
            return Ok(Arc::new(self.with_choice(self.choice())));
        };
        Err(Error::Limits(lack))
    }

    /// Fails unless whatever is planned for `self` runs on `device`.
    pub(crate) fn check_within(&self, device: &Self) -> Result<()> {
        let most = self.tuning.with_large_capacity().largest_workgroup.max(self.tuning.workgroup);
        let may_cooperate = self.cooperates && self.strategy == Strategy::Cooperative;
        let fits = self.largest_workgroup(most) <= device.largest_workgroup(most)
            && self.workgroup_memory() <= device.workgroup_memory()
            && (device.cooperates || !may_cooperate)
            && self.subgroup_size <= device.subgroup_size
            && self.alignment().is_multiple_of(device.alignment())
            && self.binding_bytes() <= device.binding_bytes()
            && self.storage_buffers().min(16) <= device.storage_buffers();
        if fits {
            Ok(())
        } else {
            Err(Error::Limits("the target asks for more than the device has"))
        }
    }
}
