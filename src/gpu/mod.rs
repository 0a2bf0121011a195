//! The GPU back end.
//!
//! It is a thin executor. A [`Plan`] is [`prepared`] on the device, then [`bound`] to buffers, and then
//! recorded. [`stream`] does that for host slices, and the [`tuner`] times plans on a [`rig`].

mod adapter;
mod bound;
mod buffers;
mod faults;
mod host;
mod pipelines;
mod pool;
mod prepared;
mod reserve;
mod rig;
mod statistics;
mod stream;
mod textures;
mod tuner;

use std::sync::Arc;

pub use bound::Bound;
pub use buffers::{BufferRange, Buffers, Resource};
#[cfg(feature = "reference")]
pub(crate) use faults::Wait;
pub use prepared::Prepared;
pub use rig::Rig;
pub use textures::TextureRange;
pub use tuner::{Candidate, Tuned};

use crate::{Choice, Layer, Pass, Plan, Result, Strategy, Target, TensorDesc};

/// Runs normalization layers on one wgpu device.
///
/// It has two levels. [`normalize`](Self::normalize) and [`run`](Self::run) take host slices.
/// Below them, [`plan`](Self::plan) a layer once, [`bind`](Self::bind) it to your buffers once, and
/// [`record`](Bound::record) it on every frame. If the buffers or the lengths keep changing,
/// [`prepare`](Self::prepare) it first.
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
    target: Arc<Target>,
}

#[derive(Debug)]
struct Shared {
    device: wgpu::Device,
    queue: wgpu::Queue,
    capabilities: Arc<Target>,
    pipelines: pipelines::Pipelines,
    pool: pool::Pool,
    reserve: reserve::Reserve,
}

impl GpuNorm {
    /// [`request`](Self::request), blocking this thread.
    ///
    /// # Errors
    /// [`Error::NoAdapter`](crate::Error::NoAdapter), or an error of the device.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn new() -> Result<Self> {
        pollster::block_on(Self::request())
    }

    /// Opens a device of its own on the adapter that [`find_adapter`](Self::find_adapter) picks.
    ///
    /// # Errors
    /// [`Error::NoAdapter`](crate::Error::NoAdapter), or an error of the device.
    pub async fn request() -> Result<Self> {
        Self::from_adapter(&Self::find_adapter().await?).await
    }

    /// Borrows an app's device, and works within the features and limits that it was given.
    ///
    /// The device's error and device-lost handlers stay as they are.
    /// [`useful_features`](Self::useful_features) and [`useful_limits`](Self::useful_limits) say
    /// what is worth requesting.
    ///
    /// # Errors
    /// [`Error::Limits`](crate::Error::Limits) if the device cannot run compute shaders with four storage buffers.
    #[cfg_attr(
        target_arch = "wasm32",
        expect(clippy::arc_with_non_send_sync, reason = "wgpu is not Send there")
    )]
    pub fn from_device(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let target =
            Target::of(&device.adapter_info(), device.features(), device.limits()).checked()?;
        let shared = Shared {
            device: device.clone(),
            queue: queue.clone(),
            capabilities: target.clone(),
            pipelines: Default::default(),
            pool: Default::default(),
            reserve: Default::default(),
        };
        Ok(Self { shared: Arc::new(shared), target })
    }

    /// A clone that asks for this strategy.
    #[must_use]
    pub fn with_strategy(&self, strategy: Strategy) -> Self {
        self.with_choice(Choice { strategy, ..self.target.choice() })
    }

    /// A clone that plans with this strategy and tuning, such as [`tune`](Self::tune) found.
    #[must_use]
    pub fn with_choice(&self, choice: Choice) -> Self {
        Self { shared: self.shared.clone(), target: Arc::new(self.target.with_choice(choice)) }
    }

    /// A clone that plans for a lesser or differently tuned device, to test what would run there.
    ///
    /// # Errors
    /// [`Error::Limits`](crate::Error::Limits) if the target asks for more than this device has.
    pub fn with_target(&self, target: Target) -> Result<Self> {
        let target = target.checked()?;
        target.check_within(&self.shared.capabilities)?;
        Ok(Self { shared: self.shared.clone(), target })
    }

    /// What this context plans for.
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

    /// Plans a pass for this device. It takes microseconds, and touches no GPU state.
    ///
    /// # Errors
    /// As for [`Plan::new`].
    pub fn plan(&self, layer: &Layer, tensor: &TensorDesc, pass: Pass) -> Result<Plan> {
        Plan::on(layer, tensor, pass, &self.target)
    }
}
