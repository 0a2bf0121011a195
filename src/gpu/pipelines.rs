//! Compiles each variant once, and keeps a bounded number of them.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::shader::{
    self, Bindings, FIRST_SLOT_BINDING, Kernel, MAILBOX_BINDING, Switches, TABLE_BINDING,
};

/// Sizes are uniforms, so an app meets a few dozen variants. This only guards against the rest.
const CAPACITY: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub kernel: Kernel,
    pub switches: Switches,
    pub bindings: Bindings,
}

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

    pub fn get(&self, device: &wgpu::Device, variant: Variant) -> Pipeline {
        let mut cache = self.lock();
        cache.clock += 1;
        let now = cache.clock;
        if let Some((pipeline, used)) = cache.entries.get_mut(&variant) {
            *used = now;
            return pipeline.clone();
        }
        // Other threads go on while this one compiles.
        drop(cache);
        let pipeline = compile(device, variant);
        let entries = &mut self.lock().entries;
        if entries.len() >= CAPACITY {
            let oldest = entries.values().map(|(_, used)| *used).min();
            entries.retain(|_, (_, used)| Some(*used) != oldest);
        }
        entries.insert(variant, (pipeline.clone(), now));
        pipeline
    }
}

fn compile(device: &wgpu::Device, Variant { kernel, switches, bindings }: Variant) -> Pipeline {
    let entry_point = kernel.stage.entry_point();
    let label = format!("gpunorm {entry_point} {}", kernel.dtype);
    let label = Some(label.as_str());
    let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let storage = |binding, writable: bool| {
        entry(binding, wgpu::BufferBindingType::Storage { read_only: !writable })
    };
    let mut entries = vec![
        entry(0, wgpu::BufferBindingType::Uniform),
        storage(TABLE_BINDING, bindings.table_writable),
    ];
    entries.extend(kernel.stage.uses_mailbox().then(|| storage(MAILBOX_BINDING, true)));
    entries.extend(
        bindings
            .distinct_slots()
            .map(|slot| storage(FIRST_SLOT_BINDING + slot as u32, bindings.writable[slot])),
    );

    let layout = device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: 0,
    });
    let source = wgpu::ShaderSource::Wgsl(shader::source(kernel, bindings).into());
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&pipeline_layout),
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
        entry_point: Some(entry_point),
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &switches.constants(),
            // Kernels use only what they have written.
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    Pipeline { pipeline, layout }
}
