//! Finds an adapter, and says what is worth asking of it.

use crate::{Error, GpuNorm, Result};

/// An instance, and its adapters if they may be listed only once.
type Shared = (wgpu::Instance, Option<Vec<wgpu::Adapter>>);

fn new_instance(backends: wgpu::Backends) -> wgpu::Instance {
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    wgpu::Instance::new(wgpu::InstanceDescriptor { backends, ..descriptor })
}

/// wgpu knows a buffer by a number that is unique only within its instance. With one instance for all
/// contexts it refuses another device's buffer, where it would take that for one of this device's.
///
/// OpenGL's adapters come with it, because listing them again panics while a thread uses them.
#[cfg(not(target_arch = "wasm32"))]
fn shared_instance(backends: wgpu::Backends) -> Shared {
    use std::collections::BTreeMap;
    use std::sync::{Mutex, PoisonError};
    static INSTANCES: Mutex<BTreeMap<u32, Shared>> = Mutex::new(BTreeMap::new());
    let open = || {
        let instance = new_instance(backends);
        let list = || pollster::block_on(instance.enumerate_adapters(backends));
        let adapters = backends.contains(wgpu::Backends::GL).then(list);
        (instance, adapters)
    };
    let mut instances = INSTANCES.lock().unwrap_or_else(PoisonError::into_inner);
    instances.entry(backends.bits()).or_insert_with(open).clone()
}

/// A browser's buffers are objects, not numbers.
#[cfg(target_arch = "wasm32")]
fn shared_instance(backends: wgpu::Backends) -> Shared {
    (new_instance(backends), None)
}

impl GpuNorm {
    /// Finds the best adapter: a hardware GPU if there is one, otherwise a software one.
    ///
    /// The environment variables `WGPU_BACKEND`, `WGPU_ADAPTER_NAME` and `WGPU_POWER_PREF` apply.
    ///
    /// # Errors
    /// [`Error::NoAdapter`].
    pub async fn find_adapter() -> Result<wgpu::Adapter> {
        let name = std::env::var("WGPU_ADAPTER_NAME").ok().map(|name| name.to_lowercase());
        let allowed = wgpu::Backends::all().with_env();
        let mut software = None;
        // Starting OpenGL is slow, so it is tried only if the others have no hardware.
        for backends in [wgpu::Backends::PRIMARY & allowed, wgpu::Backends::SECONDARY & allowed] {
            let (instance, listed) = shared_instance(backends);
            let is_wanted = |adapter: &wgpu::Adapter| {
                name.as_ref()
                    .is_none_or(|name| adapter.get_info().name.to_lowercase().contains(name))
            };
            let adapter = if let Some(listed) = listed {
                listed.into_iter().find(is_wanted)
            } else if name.is_some() {
                instance.enumerate_adapters(backends).await.into_iter().find(is_wanted)
            } else {
                let power_preference = wgpu::PowerPreference::from_env()
                    .unwrap_or(wgpu::PowerPreference::HighPerformance);
                instance
                    .request_adapter(&wgpu::RequestAdapterOptions {
                        power_preference,
                        ..Default::default()
                    })
                    .await
                    .ok()
            };
            match adapter {
                Some(adapter) if adapter.get_info().device_type != wgpu::DeviceType::Cpu => {
                    return Ok(adapter);
                }
                _ => software = software.or(adapter),
            }
            if cfg!(target_arch = "wasm32") {
                break;
            }
        }
        software.ok_or_else(|| {
            Error::NoAdapter(match name {
                Some(name) => format!("none has {name:?} in its name, as WGPU_ADAPTER_NAME asks"),
                None if allowed != wgpu::Backends::all() => {
                    "no driver that WGPU_BACKEND allows answered".into()
                }
                None => "no Vulkan, Metal, Direct3D 12, OpenGL or WebGPU driver answered".into(),
            })
        })
    }

    /// The optional features of an adapter that make kernels faster. None is required.
    pub fn useful_features(adapter: &wgpu::Adapter) -> wgpu::Features {
        adapter.features() & crate::plan::useful_features(adapter.get_info().backend)
    }

    /// Raises those of your `limits` that make kernels faster, as far as the adapter allows. Larger
    /// bindings mean fewer dispatches for large tensors.
    ///
    /// ```
    /// # use gpunorm::*;
    /// # pollster::block_on(async {
    /// # let adapter = GpuNorm::find_adapter().await?;
    /// let descriptor = wgpu::DeviceDescriptor {
    ///     required_features: GpuNorm::useful_features(&adapter),
    ///     required_limits: GpuNorm::useful_limits(&adapter, wgpu::Limits::downlevel_defaults()),
    ///     ..Default::default()
    /// };
    /// let (device, queue) = adapter.request_device(&descriptor).await?;
    /// let gpu = GpuNorm::from_device(&device, &queue)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn useful_limits(adapter: &wgpu::Adapter, limits: wgpu::Limits) -> wgpu::Limits {
        let best = adapter.limits();
        wgpu::Limits {
            max_buffer_size: best.max_buffer_size,
            max_storage_buffer_binding_size: best.max_storage_buffer_binding_size,
            max_storage_buffers_per_shader_stage: best.max_storage_buffers_per_shader_stage,
            max_compute_invocations_per_workgroup: best.max_compute_invocations_per_workgroup,
            max_compute_workgroup_size_x: best.max_compute_workgroup_size_x,
            max_compute_workgroup_storage_size: best.max_compute_workgroup_storage_size,
            ..limits
        }
    }
}
