//! The GPU back end.
//!
//! It is a thin executor: a [`Plan`]'s dispatches become [`pipelines`] and [`bind`] groups, and those
//! become commands.

mod adapter;
mod bind;
mod buffers;
mod faults;
mod host;
mod pipelines;
mod pool;
mod stream;

use std::sync::Arc;

pub use bind::Bound;
pub use buffers::{BufferRange, Buffers};

use crate::{Error, Layer, Pass, Plan, Result, Strategy, Target, TensorDesc};

/// Runs normalization layers on one wgpu device.
///
/// It has two levels. [`normalize`](Self::normalize) and [`run`](Self::run) take host slices.
/// Below them, [`plan`](Self::plan) a layer once, [`bind`](Self::bind) it to your buffers once, and
/// [`record`](Bound::record) it on every frame.
///
/// Clones are cheap and share their caches. It is `Send + Sync` on native targets.
///
/// ```
/// # use gpunorm::*;
/// async fn rms_norm(gpu: &GpuNorm, row: &[f16]) -> Result<Vec<f16>> {
///     gpu.normalize(&Layer::rms(-1), &TensorDesc::nchw(DType::F16, [row.len()]), row).await
/// }
/// let y = pollster::block_on(rms_norm(&GpuNorm::new()?, &[f16::from_f32(-7.0); 5]))?;
/// assert!((y[0].to_f32() + 1.0).abs() < 1e-3);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct GpuNorm {
    shared: Arc<Shared>,
    target: Target,
}

#[derive(Debug)]
struct Shared {
    device: wgpu::Device,
    queue: wgpu::Queue,
    capabilities: Target,
    pipelines: pipelines::Pipelines,
    pool: pool::Pool,
}

impl GpuNorm {
    /// [`request`](Self::request), blocking this thread.
    ///
    /// # Errors
    /// [`Error::NoAdapter`], or an error of the device.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn new() -> Result<Self> {
        pollster::block_on(Self::request())
    }

    /// Opens a device of its own on the adapter that [`find_adapter`](Self::find_adapter) picks.
    ///
    /// # Errors
    /// [`Error::NoAdapter`], or an error of the device.
    pub async fn request() -> Result<Self> {
        let adapter = &Self::find_adapter().await?;
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("gpunorm"),
            required_features: Self::useful_features(adapter),
            required_limits: adapter.limits(),
            ..Default::default()
        };
        let (device, queue) = adapter
            .request_device(&descriptor)
            .await
            .map_err(|error| Error::Device(error.to_string()))?;
        Self::from_device(&device, &queue)
    }

    /// Borrows an app's device, and works within the features and limits that it was given.
    ///
    /// The device's error and device-lost handlers stay as they are.
    /// [`useful_features`](Self::useful_features) and [`useful_limits`](Self::useful_limits) say
    /// what is worth requesting.
    ///
    /// # Errors
    /// [`Error::Limits`] if the device cannot run compute shaders with four storage buffers.
    #[cfg_attr(
        target_arch = "wasm32",
        expect(clippy::arc_with_non_send_sync, reason = "wgpu is not Send there")
    )]
    pub fn from_device(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let target = Target::of(&device.adapter_info(), device.features(), device.limits());
        target.check_minimum()?;
        let shared = Shared {
            device: device.clone(),
            queue: queue.clone(),
            capabilities: target.clone(),
            pipelines: Default::default(),
            pool: Default::default(),
        };
        Ok(Self { shared: Arc::new(shared), target })
    }

    /// A clone that asks for this strategy.
    #[must_use]
    pub fn with_strategy(&self, strategy: Strategy) -> Self {
        Self { shared: self.shared.clone(), target: Target { strategy, ..self.target.clone() } }
    }

    /// A clone that plans for a lesser or differently tuned device, to test what would run there.
    ///
    /// # Errors
    /// [`Error::Limits`] if the target asks for more than this device has.
    #[doc(hidden)]
    pub fn with_target(&self, target: Target) -> Result<Self> {
        target.check_minimum()?;
        target.check_within(&self.shared.capabilities)?;
        Ok(Self { shared: self.shared.clone(), target })
    }

    /// What this context plans for.
    #[doc(hidden)]
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The device.
    pub fn device(&self) -> &wgpu::Device {
        &self.shared.device
    }

    /// The device's queue.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.shared.queue
    }

    /// How many compiled pipelines are cached. There are never more than 512.
    #[doc(hidden)]
    pub fn pipeline_count(&self) -> usize {
        self.shared.pipelines.len()
    }

    /// Plans a pass for this device. It takes microseconds, and touches no GPU state.
    ///
    /// # Errors
    /// As for [`Plan::new`].
    pub fn plan(&self, layer: &Layer, tensor: &TensorDesc, pass: Pass) -> Result<Plan> {
        Plan::new(layer, tensor, pass, &self.target)
    }
}
