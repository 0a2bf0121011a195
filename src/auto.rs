//! Picks a back end for the user.

use crate::{CpuNorm, Element, GpuNorm, Layer, Pass, Result, Slices, Strategy, TensorDesc};

/// Either back end, for work on host memory.
///
/// [`new`](Self::new) picks the faster one for that, which is the CPU: it normalizes a tensor in less
/// time than copying it to a GPU and back takes. To use a GPU all the same, wrap it yourself:
/// `AutoNorm::Gpu(GpuNorm::new()?)`. `Display` tells which it is.
///
/// ```
/// use gpunorm::{AutoNorm, DType, Layer, TensorDesc};
///
/// let norm = AutoNorm::new();
/// println!("running on {norm}");
/// let y = norm.normalize_blocking(&Layer::rms(-1), &TensorDesc::nchw(DType::F32, [2]), &[3.0f32, 3.0])?;
/// assert!((y[0] - 1.0).abs() < 1e-5);
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub enum AutoNorm {
    /// It runs on this GPU.
    Gpu(GpuNorm),
    /// It runs on the CPU.
    Cpu(CpuNorm),
}

impl AutoNorm {
    /// Picks the back end.
    pub async fn request() -> Self {
        Self::Cpu(CpuNorm::new())
    }

    /// [`GpuNorm::normalize`] or [`CpuNorm::normalize`]. The CPU does its work without yielding.
    ///
    /// # Errors
    /// As for those.
    pub async fn normalize<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        input: &[T],
    ) -> Result<Vec<T>> {
        match self {
            Self::Gpu(gpu) => gpu.normalize(layer, tensor, input).await,
            Self::Cpu(cpu) => cpu.normalize(layer, tensor, input),
        }
    }

    /// [`GpuNorm::run`], returning the strategy that ran, or [`CpuNorm::run`], returning none.
    ///
    /// # Errors
    /// As for those.
    pub async fn run<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        slices: Slices<'_, T>,
    ) -> Result<Option<Strategy>> {
        match self {
            Self::Gpu(gpu) => gpu.run(layer, tensor, pass, slices).await.map(Some),
            Self::Cpu(cpu) => cpu.run(layer, tensor, pass, slices).map(|()| None),
        }
    }
}

/// The blocking twins, which a browser does not have.
#[cfg(not(target_arch = "wasm32"))]
#[expect(clippy::missing_errors_doc, reason = "the async twins list them")]
impl AutoNorm {
    /// [`request`](Self::request), blocking this thread.
    #[expect(clippy::new_without_default, reason = "a browser does not have it")]
    pub fn new() -> Self {
        pollster::block_on(Self::request())
    }

    /// [`normalize`](Self::normalize), blocking this thread.
    pub fn normalize_blocking<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        input: &[T],
    ) -> Result<Vec<T>> {
        match self {
            Self::Gpu(gpu) => gpu.normalize_blocking(layer, tensor, input),
            Self::Cpu(cpu) => cpu.normalize(layer, tensor, input),
        }
    }

    /// [`run`](Self::run), blocking this thread.
    pub fn run_blocking<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        slices: Slices<'_, T>,
    ) -> Result<Option<Strategy>> {
        match self {
            Self::Gpu(gpu) => gpu.run_blocking(layer, tensor, pass, slices).map(Some),
            Self::Cpu(cpu) => cpu.run(layer, tensor, pass, slices).map(|()| None),
        }
    }
}

impl std::fmt::Display for AutoNorm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Gpu(gpu) => {
                let info = gpu.device().adapter_info();
                write!(f, "{} ({})", info.name, info.backend)
            }
            Self::Cpu(cpu) => write!(f, "CPU ({})", cpu.instruction_set()),
        }
    }
}
