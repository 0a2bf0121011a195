//! The CPU back end: the same validation and geometry as the GPU's, on SIMD and rayon.

mod activation;
mod alpha;
mod array;
mod block;
mod buffer;
mod cache;
mod divide;
mod grids;
mod kernels;
mod moments;
mod place;
mod prepared;
mod recent;
mod region;
mod schedule;
mod sets;
mod shape;
mod stages;
mod threads;
mod tile;
mod transfer;
mod variant;
mod vector;
mod walk;
#[cfg(target_arch = "x86_64")]
mod x86;

use fearless_simd::Level;

pub use self::prepared::CpuPrepared;
use self::vector::dispatch;
use crate::host_arrays::HostArrays;
use crate::slices::new_output;
use crate::{Element, Layer, Pass, Result, Slices, TensorDesc};

/// Runs normalization layers on the CPU, with the best instruction set that it has.
///
/// Large tensors are shared with rayon's current pool, so calls inside `ThreadPool::install` stay
/// in that pool. Small ones stay on the calling thread. The bits do not depend on the threads.
///
/// ```
/// use gpunorm::{CpuNorm, DType, Layer, TensorDesc};
///
/// let tensor = TensorDesc::nchw(DType::F32, [1, 2]);
/// let y = CpuNorm::new().normalize(&Layer::layer(-1).eps(0.0), &tensor, &[3.0f32, 5.0])?;
/// assert_eq!(y, [-1.0, 1.0]);
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CpuNorm {
    level: Level,
}

impl Default for CpuNorm {
    fn default() -> Self {
        Self::new()
    }
}

impl CpuNorm {
    /// Detects the instruction set.
    pub fn new() -> Self {
        Self { level: Level::new() }
    }

    /// One context for each instruction set that this machine has, the best first.
    pub fn each_instruction_set() -> Vec<Self> {
        let best = Level::new();
        #[cfg(target_arch = "x86_64")]
        let levels = [
            best.as_avx512().map(Level::Avx512),
            best.as_avx2().map(Level::Avx2),
            best.as_sse2().map(Level::Sse2),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let levels = [Some(best)];
        levels.into_iter().flatten().map(|level| Self { level }).collect()
    }

    /// The instruction set in use, such as `Avx2` or `Neon`.
    pub fn instruction_set(&self) -> String {
        let name = dispatch!(self.level, simd => std::any::type_name_of_val(&simd));
        name.rsplit("::").next().unwrap_or(name).into()
    }

    /// Normalizes a tensor, and returns the result.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn normalize<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        input: &[T],
    ) -> Result<Vec<T>> {
        let prepared = recent::prepared(self.level, layer, tensor, Pass::Forward)?;
        let mut output = new_output(&prepared.problem, input)?;
        let mut slices = Slices::new(input).output(&mut output);
        slices.arrays.are_fresh = true;
        prepared.run_with(self.level, layer, &mut slices.arrays)?;
        Ok(output)
    }

    /// Runs any pass.
    ///
    /// # Errors
    /// Whatever is wrong with the descriptions or the slices, before anything is written.
    pub fn run<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        mut slices: Slices<'_, T>,
    ) -> Result<()> {
        self.run_arrays(layer, tensor, pass, &mut slices.arrays)
    }

    #[inline(never)]
    fn run_arrays(
        self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        arrays: &mut HostArrays,
    ) -> Result<()> {
        recent::prepared(self.level, layer, tensor, pass)?.run_with(self.level, layer, arrays)
    }

    /// Checks and schedules a pass once, for any number of calls.
    ///
    /// # Errors
    /// Whatever is wrong with the descriptions.
    pub fn prepare(&self, layer: &Layer, tensor: &TensorDesc, pass: Pass) -> Result<CpuPrepared> {
        CpuPrepared::new(self.level, layer, tensor, pass)
    }
}
