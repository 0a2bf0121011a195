//! The CPU back end: the same validation and geometry as the GPU's, on SIMD and rayon.

mod activation;
mod arrays;
mod backward;
mod cache;
mod forward;
mod moments;
mod parameters;
mod segments;
mod spans;
mod stages;
mod tensors;
mod tile;
mod tree;
mod vector;
mod walk;

use fearless_simd::Level;

use self::stages::{Stages, Unwritten};
use self::tensors::{Tensors, take_written};
use self::vector::dispatch;
use crate::Access;
use crate::host_arrays::HostArrays;
use crate::problem::Problem;
use crate::slices::new_output;
use crate::{DType, Element, Layer, Moments, Operand, Pass, Result, Slices, TensorDesc, bf16, f16};

/// Runs normalization layers on the CPU, with the best instruction set that it has.
///
/// Large tensors are spread over rayon's current pool, so calls inside `ThreadPool::install` stay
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
        let mut output = new_output(layer, tensor, input)?;
        self.run(layer, tensor, Pass::Forward, Slices::new(input).output(&mut output))?;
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
        slices: Slices<'_, T>,
    ) -> Result<()> {
        let problem = Problem::new(layer, tensor, pass)?;
        slices.arrays.check(&problem)?;
        self.run_checked(&problem, slices.arrays);
        Ok(())
    }

    /// Not generic, so that the kernels are compiled once, with this crate's optimization level.
    #[inline(never)]
    fn run_checked<'a>(self, problem: &'a Problem, mut arrays: HostArrays<'a>) {
        if problem.geometry.size.len() == 0 {
            for (operand, need) in
                problem.needs.iter().filter(|(_, need)| need.access == Access::Write)
            {
                arrays.bytes_mut(operand)[..need.bytes()].fill(0);
            }
            return update_running(problem, &[], &mut arrays);
        }
        let written = take_written(problem, &mut arrays);
        let mut moments: &mut [Moments] =
            if problem.computes_moments() { arrays.take_mut(Operand::Statistics) } else { &mut [] };
        let sums =
            if problem.computes_sums() { arrays.take_mut(Operand::GradientSums) } else { &mut [] };
        let mut for_running = Vec::new();
        if moments.is_empty() && problem.computes_moments() && problem.running().is_some() {
            for_running.resize(problem.geometry.sets(), Moments::default());
            moments = &mut for_running;
        }

        let (level, unwritten) = (self.level, Unwritten { moments, sums, first_set: 0 });
        let tensors = Tensors::new(level, problem, &arrays, &written);
        let parameter_sums = match tensors.dtype {
            DType::F32 => Stages::<f32>::new(level, problem, &tensors, &arrays).run(unwritten),
            DType::F16 => Stages::<f16>::new(level, problem, &tensors, &arrays).run(unwritten),
            DType::BF16 => Stages::<bf16>::new(level, problem, &tensors, &arrays).run(unwritten),
        };
        drop(tensors);

        update_running(problem, moments, &mut arrays);
        let gradients = [Operand::GradBias, Operand::GradScale, Operand::GradBroadcastAddend];
        for (operand, sums) in gradients.into_iter().zip(parameter_sums) {
            for (gradient, sum) in arrays.take_mut::<f32>(operand).iter_mut().zip(sums.values) {
                *gradient =
                    (sum + if problem.layer.accumulates { (*gradient).into() } else { 0.0 }) as f32;
            }
        }
    }
}

/// Follows the statistics that the pass `computed`, or else those that it was given.
fn update_running(problem: &Problem, computed: &[Moments], arrays: &mut HostArrays<'_>) {
    let Some(running) = problem.running() else { return };
    let [mean, var]: [&mut [f32]; 2] =
        [Operand::RunningMean, Operand::RunningVar].map(|operand| arrays.take_mut(operand));
    let moments =
        if problem.computes_moments() { computed } else { arrays.elements(Operand::Statistics) };
    let weight = f64::from(running.weight);
    let blend =
        |old: &mut f32, new: f64| *old = ((1.0 - weight) * f64::from(*old) + weight * new) as f32;
    for ((moments, mean), var) in
        moments.iter().zip(mean).zip(var).filter(|((moments, _), _)| moments.count > 1)
    {
        blend(mean, moments.mean());
        blend(var, f64::from(moments.m2) / f64::from(moments.count - u32::from(running.unbiased)));
    }
}
