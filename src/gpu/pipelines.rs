//! Compiles each variant once, and keeps a bounded number of them.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::plan::Variant;

/// Sizes are uniforms, so an app meets dozens of variants, or hundreds if every shape differs.
/// This only guards against the rest.
const CAPACITY: usize = 512;

#[derive(Clone, Debug)]
pub(crate) struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Debug, Default)]
pub(crate) struct Pipelines {
    cache: Mutex<Cache>,
}

#[derive(Debug, Default)]
struct Cache {
    /// Each with the time of its last use.
    entries: HashMap<Variant, (Pipeline, u64)>,
    clock: u64,
}

impl Pipelines {
    fn lock(&self) -> std::sync::MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn len(&self) -> usize {
        self.lock().entries.len()
    }

    /// Forgets everything. After a device error, some entries may be invalid.
    pub fn clear(&self) {
        self.lock().entries.clear();
    }

    pub fn get(&self, device: &wgpu::Device, variant: &Variant) -> Pipeline {
        let mut cache = self.lock();
        cache.clock += 1;
        let now = cache.clock;
        if let Some((pipeline, used)) = cache.entries.get_mut(variant) {
            *used = now;
            return pipeline.clone();
        }
        // Other threads go on while this one compiles.
        drop(cache);
        let pipeline = compile(device, variant, variant.source_for(device.adapter_info().backend));
        let entries = &mut self.lock().entries;
        if entries.len() >= CAPACITY {
            let oldest = entries.values().map(|(_, used)| *used).min();
            entries.retain(|_, (_, used)| Some(*used) != oldest);
        }
        entries.insert(variant.clone(), (pipeline.clone(), now));
        pipeline
    }
}

#[cfg(test)]
impl crate::GpuNorm {
    pub(crate) fn replace_shader(&self, variant: &Variant, source: String) {
        let pipeline = compile(self.device(), variant, source);
        self.shared.pipelines.lock().entries.insert(variant.clone(), (pipeline, 0));
    }
}

fn compile(device: &wgpu::Device, variant: &Variant, source: String) -> Pipeline {
    let entry_point = variant.kernel.stage.name();
    let label = format!("gpunorm {entry_point}");
    let label = Some(label.as_str());
    let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let storage = variant.owned_bindings().map(|(_, binding)| {
        let ty = wgpu::BufferBindingType::Storage { read_only: !binding.writable };
        entry(binding.owner.binding(), ty)
    });
    let entries: Vec<_> =
        [entry(0, wgpu::BufferBindingType::Uniform)].into_iter().chain(storage).collect();

    let layout = device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: 0,
    });
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&pipeline_layout),
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
        entry_point: Some(entry_point),
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            // Kernels use only what they have written.
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    Pipeline { pipeline, layout }
}
