//! Compiles each shader once, and keeps a bounded number of them.

use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use crate::plan::buffer_type;
use crate::{Dispatch, GpuNorm, Result, Shader};

/// Sizes are uniforms, so an app meets dozens of shaders, or hundreds if every shape differs.
/// This only guards against the rest.
const CAPACITY: usize = 512;

#[derive(Debug)]
pub(crate) struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

#[derive(Debug, Default)]
pub(super) struct Pipelines(Mutex<Cache>);

#[derive(Debug, Default)]
struct Cache {
    /// Each with the time of its last use.
    entries: HashMap<Shader, (Arc<Pipeline>, u64)>,
    clock: u64,
}

impl Pipelines {
    fn lock(&self) -> std::sync::MutexGuard<'_, Cache> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets everything. After a device error, some entries may be invalid.
    pub fn clear(&self) {
        self.lock().entries.clear();
    }

    fn get(&self, shader: &Shader) -> Option<Arc<Pipeline>> {
        let Cache { entries, clock } = &mut *self.lock();
        *clock += 1;
        let (pipeline, used) = entries.get_mut(shader)?;
        *used = *clock;
        Some(pipeline.clone())
    }

    fn insert(&self, shader: Shader, pipeline: Arc<Pipeline>) {
        let Cache { entries, clock } = &mut *self.lock();
        if entries.len() >= CAPACITY {
            let oldest = entries.values().map(|(_, used)| *used).min();
            entries.retain(|_, (_, used)| Some(*used) != oldest);
        }
        entries.insert(shader, (pipeline, *clock));
    }
}

impl GpuNorm {
    /// The shaders whose pipelines are cached. There are never more than 512.
    pub fn compiled_shaders(&self) -> Vec<Shader> {
        self.shared.pipelines.lock().entries.keys().cloned().collect()
    }

    pub(super) fn pipeline(&self, dispatch: &Dispatch) -> Result<Arc<Pipeline>> {
        let backend = || self.device().adapter_info().backend;
        let cached = self.shared.pipelines.get(&dispatch.shader);
        cached.map_or_else(|| self.compile(dispatch, &dispatch.shader.wgsl(backend())), Ok)
    }

    pub(crate) fn compile(&self, dispatch: &Dispatch, source: &str) -> Result<Arc<Pipeline>> {
        let others = dispatch.bindings.iter().map(|binding| (binding.index, binding.ty));
        let bindings =
            [(0, buffer_type(wgpu::BufferBindingType::Uniform))].into_iter().chain(others);
        let pipeline = self.new_pipeline(dispatch.shader.entry_point(), source, bindings)?;
        self.shared.pipelines.insert(dispatch.shader.clone(), pipeline.clone());
        Ok(pipeline)
    }

    pub(super) fn new_pipeline(
        &self,
        entry_point: &str,
        source: &str,
        bindings: impl IntoIterator<Item = (u32, wgpu::BindingType)>,
    ) -> Result<Arc<Pipeline>> {
        let (device, label) = (self.device(), format!("gpunorm {entry_point}"));
        let label = Some(label.as_str());
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        };
        let entries = &bindings.into_iter().map(entry).collect::<Vec<_>>();
        self.guarded_compiling(|| {
            let layout = device
                .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
            let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            });
            let source = wgpu::ShaderSource::Wgsl(source.into());
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&pipeline_layout),
                module: &device
                    .create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
                entry_point: Some(entry_point),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    // Kernels use only what they have written.
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            });
            Ok(Arc::new(Pipeline { pipeline, layout }))
        })
    }
}
