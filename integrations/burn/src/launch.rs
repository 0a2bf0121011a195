//! Puts a plan's dispatches into burn's own stream of kernels, so nothing is flushed or waited for.

use burn::backend::DispatchDevice;
use burn::backend::wgpu::{CubeBackend, CubeTensor};
use burn::cubecl::client::Client;
use burn::cubecl::ir::{PciVendor, UIntKind, features::Plane};
use burn::cubecl::prelude::*;
use burn::cubecl::server::{Handle, KernelArguments, MetadataBindingInfo};
use burn::cubecl::zspace::metadata::Metadata;
use burn::cubecl::{CubeKernel, PrecompiledSource};
use burn::tensor::Device;
use burn_cubecl::kernel::{into_contiguous, untile};
use gpunorm::wgpu::{Backend, DeviceType};
use gpunorm::{Aliasing, Operand, Plan, Shader, Target, TensorDesc, Tuning};

use crate::job::{Job, RunsJobs, Tensors, find};

/// Whether gpunorm's kernels run on a device. They do on a wgpu device, unless burn's feature `vulkan` or
/// `metal` has made it compile another language than WGSL.
pub fn is_supported(device: &Device) -> bool {
    client_of(device).is_some()
}

pub(crate) fn client_of(device: &Device) -> Option<Client> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => {
            Some(device.client()).filter(|client| client.name() == "wgpu<wgsl>")
        }
        _ => None,
    }
}

pub(crate) fn target_of(client: &Client) -> Target {
    let (properties, mut target) = (client.properties(), Target::default());
    let (hardware, limits) = (&properties.hardware, &mut target.limits);
    limits.max_storage_buffer_binding_size = properties.memory.max_page_size;
    limits.max_buffer_size = properties.memory.max_page_size;
    limits.min_storage_buffer_offset_alignment = properties.memory.alignment as u32;
    limits.max_storage_buffers_per_shader_stage = hardware.max_bindings;
    limits.max_compute_invocations_per_workgroup = hardware.max_units_per_cube;
    limits.max_compute_workgroup_size_x = hardware.max_cube_dim.0;
    limits.max_compute_workgroup_storage_size = hardware.max_shared_memory_size as u32;
    // burn does not tell whether it is on Direct3D, where kernels cannot use subgroups.
    if has_subgroups(client) && !cfg!(windows) {
        target.subgroup_size = hardware.plane_size_min.max(1) as usize;
    }
    // Nor does it tell a discrete GPU from an integrated one.
    let card = properties.identity.physical.as_ref();
    let vendor = card.and_then(|card| card.vendor);
    let device_type = match vendor {
        Some(PciVendor::Nvidia) => DeviceType::DiscreteGpu,
        _ if card.is_none() && !cfg!(target_arch = "wasm32") => DeviceType::Cpu,
        _ => DeviceType::Other,
    };
    target.tuning = Tuning::of(device_type, vendor.map_or(0, PciVendor::id));
    target
}

fn has_subgroups(client: &Client) -> bool {
    client.properties().features.plane.contains(Plane::Ops)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Kernel(Shader, Backend);

impl KernelMetadata for Kernel {
    fn id(&self) -> KernelId {
        KernelId::new::<Self>().info(self.clone())
    }

    fn address_type(&self) -> ElemType {
        UIntKind::U32.into()
    }
}

impl CubeKernel for Kernel {
    /// It is empty, because `source` stands in for it.
    fn define(&self) -> KernelDefinition {
        let size = CubeDim::new_1d(self.0.workgroup_size());
        let settings = KernelSettings::new(size.0, ExecutionMode::Checked, AddressType::U32);
        KernelDefinition { body: Scope::root(settings.clone()), settings, info: Default::default() }
    }

    fn source(&self) -> Option<PrecompiledSource> {
        Some(PrecompiledSource {
            source: self.0.wgsl_in_order(self.1),
            entrypoint_name: self.0.entry_point().into(),
            lang: "wgsl",
        })
    }
}

/// Strides without gaps, for axes in the same order as a tensor's.
fn compact_strides(tensor: &CubeTensor) -> Vec<usize> {
    let (shape, own) = (tensor.meta.shape(), tensor.meta.strides());
    let mut axes: Vec<_> = (0..shape.len()).rev().collect();
    axes.sort_by_key(|&axis| own[axis]);
    let (mut strides, mut stride) = (vec![0; shape.len()], 1);
    for axis in axes {
        (strides[axis], stride) = (stride, stride * shape[axis]);
    }
    strides
}

/// The results lie as the input does.
fn plan(job: &Job, reads: &Tensors<CubeTensor>) -> gpunorm::Result<(Plan, Vec<usize>)> {
    let strides = compact_strides(&reads[0].1);
    let of_reads = reads.iter().map(|(operand, own)| (*operand, &own.meta.strides()[..]));
    let all = of_reads.chain(job.results.iter().map(|result| (result.0, &strides[..])));
    let place = |tensor: TensorDesc, (operand, strides): (Operand, &[usize])| {
        tensor.with_strides(operand, 0, strides)
    };
    let tensor = all.filter(|own| own.0.is_tensor()).fold(job.tensor.clone(), place);
    Ok((Plan::new(&job.layer, &tensor, job.pass, &job.target)?, strides))
}

impl RunsJobs for CubeBackend {
    fn run(job: Job, reads: Tensors<CubeTensor>) -> Tensors<CubeTensor> {
        // Tensors are read where they lie, unless they were expanded and so have elements in common.
        let is_in_place = |operand: Operand, own: &CubeTensor| {
            own.meta.shape().contains(&0) || (operand.is_tensor() && own.is_nonoverlapping())
        };
        let laid_out = |keeps: &dyn Fn(Operand, &CubeTensor) -> bool,
                        reads: Tensors<CubeTensor>|
         -> Tensors<_> {
            let each = |(operand, own)| {
                (operand, if keeps(operand, &own) { untile(own) } else { into_contiguous(own) })
            };
            reads.into_iter().map(each).collect()
        };
        let mut reads = laid_out(&is_in_place, reads);
        let (plan, strides) = plan(&job, &reads).unwrap_or_else(|_| {
            reads = laid_out(&|_, _| false, std::mem::take(&mut reads));
            plan(&job, &reads).expect("the job was checked on dense tensors")
        });
        let CubeTensor { client, device, .. } = &reads[0].1;
        let allocate =
            |(operand, (shape, dtype)): (Operand, (burn::tensor::Shape, burn::tensor::DType))| {
                let handle = client.empty(shape.num_elements() * dtype.size());
                let metadata =
                    Metadata::new(shape, if operand.is_tensor() { &strides[..] } else { &[1] });
                (operand, CubeTensor::new(client.clone(), handle, metadata, device.clone(), dtype))
            };
        let results: Tensors<_> = job.results.into_iter().map(allocate).collect();
        let handles =
            reads.iter().chain(&results).map(|(operand, own)| (*operand, own.handle.clone()));
        launch(client, &plan, handles.collect());
        results
    }
}

fn launch(client: &Client, plan: &Plan, mut handles: Tensors<Handle>) {
    let size_of = |operand| plan.buffer_size(operand).unwrap_or(0) as usize;
    // burn's tensors share buffers as its allocator sees fit.
    let short = handles
        .iter()
        .filter(|(operand, handle)| (handle.size_in_used() as usize) < size_of(*operand));
    let aliasing = short.fold(Aliasing::one_buffer(), |aliasing, own| aliasing.unpadded(own.0));
    // Only OpenGL needs other shaders, and it has no subgroups.
    let backend = if has_subgroups(client) { Backend::Vulkan } else { Backend::Gl };
    for dispatch in plan.program(&aliasing) {
        let mut arguments = KernelArguments::new();
        for binding in &dispatch.bindings {
            let handle = find(&handles, binding.operand).cloned().unwrap_or_else(|| {
                let new = match binding.operand {
                    Operand::Constants => {
                        let mut constants = plan.constants().to_vec();
                        constants.resize(size_of(Operand::Constants), 0);
                        client.create_from_slice(&constants)
                    }
                    scratch => client.empty(size_of(scratch)),
                };
                handles.push((binding.operand, new.clone()));
                new
            });
            arguments = arguments.with_buffer(handle.offset_start(binding.offset).binding());
        }
        let uniform = MetadataBindingInfo::custom(bytemuck::pod_collect_to_vec(dispatch.uniform));
        let [x, y, z] = dispatch.grid;
        client.launch(
            Box::new(Kernel(dispatch.shader, backend)),
            CubeCount::Static(x, y, z),
            arguments.with_info(uniform),
        );
    }
}
