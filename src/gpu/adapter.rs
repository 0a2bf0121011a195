//! Finds an adapter, and opens a device on it.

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

/// The back ends that `WGPU_BACKEND` allows. OpenGL comes apart and last, because it is slow to start.
fn backend_groups() -> impl Iterator<Item = wgpu::Backends> {
    let groups = [wgpu::Backends::PRIMARY, wgpu::Backends::SECONDARY];
    let allowed = groups.into_iter().map(|group| group & wgpu::Backends::all().with_env());
    allowed.take(if cfg!(target_arch = "wasm32") { 1 } else { 2 })
}

async fn adapters_of(backends: wgpu::Backends) -> Vec<wgpu::Adapter> {
    match shared_instance(backends) {
        (_, Some(listed)) => listed,
        (instance, None) => instance.enumerate_adapters(backends).await,
    }
}

impl GpuNorm {
    /// Every adapter of the back ends that `WGPU_BACKEND` allows.
    pub async fn adapters() -> Vec<wgpu::Adapter> {
        let mut all = Vec::new();
        for backends in backend_groups() {
            all.extend(adapters_of(backends).await);
        }
        all
    }

    /// Opens a device of its own on an adapter.
    ///
    /// ```
    /// # use gpunorm::*;
    /// # pollster::block_on(async {
    /// let adapters = GpuNorm::adapters().await;
    /// let is_integrated = |adapter: &&wgpu::Adapter| adapter.get_info().device_type == wgpu::DeviceType::IntegratedGpu;
    /// let gpu = GpuNorm::from_adapter(adapters.iter().find(is_integrated).unwrap_or(&adapters[0])).await?;
    /// # Ok::<(), Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for [`from_device`](Self::from_device), or an error of the device.
    pub async fn from_adapter(adapter: &wgpu::Adapter) -> Result<Self> {
        Self::from_adapter_within(adapter, wgpu::Features::all(), adapter.limits()).await
    }

    /// The same with no more than these features and limits, as a lesser device would have.
    ///
    /// # Errors
    /// As for [`from_adapter`](Self::from_adapter).
    pub async fn from_adapter_within(
        adapter: &wgpu::Adapter,
        features: wgpu::Features,
        limits: wgpu::Limits,
    ) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("gpunorm"),
            required_features: Self::useful_features(adapter) & features,
            required_limits: limits.or_worse_values_from(&adapter.limits()),
            ..Default::default()
        };
        let opened = adapter.request_device(&descriptor).await;
        let (device, queue) = opened.map_err(|error| Error::Device(error.to_string()))?;
        Self::from_device(&device, &queue)
    }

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
        for backends in backend_groups() {
            let is_wanted = |adapter: &wgpu::Adapter| {
                name.as_ref()
                    .is_none_or(|name| adapter.get_info().name.to_lowercase().contains(name))
            };
            let adapter = if name.is_some() || backends.contains(wgpu::Backends::GL) {
                adapters_of(backends).await.into_iter().find(is_wanted)
            } else {
                let power_preference = wgpu::PowerPreference::from_env()
                    .unwrap_or(wgpu::PowerPreference::HighPerformance);
                shared_instance(backends)
                    .0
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

    /// The optional features of an adapter that are worth requesting: subgroups make kernels faster, and
    /// timestamps make [`tune`](Self::tune) more exact. The rest let more formats be storage textures.
    /// None is required.
    pub fn useful_features(adapter: &wgpu::Adapter) -> wgpu::Features {
        let subgroups = crate::plan::subgroup_feature(adapter.get_info().backend);
        let formats = wgpu::Features::BGRA8UNORM_STORAGE
            | wgpu::Features::TEXTURE_ADAPTER_SPECIFIC_FORMAT_FEATURES;
        adapter.features() & (subgroups | wgpu::Features::TIMESTAMP_QUERY | formats)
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
