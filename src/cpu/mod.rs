//! The CPU back end: the same validation and geometry as the GPU's, on SIMD and rayon.

mod activation;
mod backward;
mod cache;
mod forward;
mod moments;
mod segments;
mod spans;
mod stages;
mod tile;
mod tree;
mod vector;
mod walk;

use fearless_simd::Level;

use self::backward::Sums;
use self::spans::{Results, Sources};
use self::stages::{Stages, Unwritten};
use self::tree::Subarray;
use self::vector::dispatch;
use crate::Access;
use crate::problem::Problem;
use crate::slices::{Bytes, HostArrays, new_output};
use crate::tensor::View;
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

    /// Runs any pass. Tensors with gaps go through a dense copy.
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
        let problem = slices.check(layer, tensor, pass)?;
        self.run_checked(&problem, slices.arrays);
        Ok(())
    }

    /// Not generic, so that the kernels are compiled once, with this crate's optimization level.
    #[inline(never)]
    fn run_checked(self, problem: &Problem, mut arrays: HostArrays<'_>) {
        if problem.geometry.size.len() == 0 {
            for (operand, need) in
                problem.needs.iter().filter(|(_, need)| need.access == Access::Write)
            {
                arrays.bytes_mut(operand)[..need.bytes()].fill(0);
            }
            return update_running(problem, &[], &mut arrays);
        }
        match problem.dtype {
            DType::F32 => self.run_typed::<f32>(problem, arrays),
            DType::F16 => self.run_typed::<f16>(problem, arrays),
            DType::BF16 => self.run_typed::<bf16>(problem, arrays),
        }
    }

    fn run_typed<T: Element>(self, problem: &Problem, mut arrays: HostArrays<'_>) {
        let in_place =
            matches!(arrays.get(Operand::Input).map(|input| &input.bytes), Some(Bytes::SameAs(_)));
        let first = if problem.is_backward() { Operand::GradInput } else { Operand::Output };
        let [mut first, mut second] = [first, Operand::GradResidual]
            .map(|operand| Written::<T>::new(problem, operand, arrays.take_mut(operand), in_place));
        let mut moments: &mut [Moments] =
            if problem.computes_moments() { arrays.take_mut(Operand::Statistics) } else { &mut [] };
        let sums =
            if problem.computes_sums() { arrays.take_mut(Operand::GradientSums) } else { &mut [] };
        let mut for_running = Vec::new();
        if moments.is_empty() && problem.computes_moments() && problem.running().is_some() {
            for_running.resize(problem.geometry.sets(), Moments::default());
            moments = &mut for_running;
        }

        let [input, residual, gradient] = [Operand::Input, Operand::Residual, Operand::GradOutput]
            .map(|operand| read::<T>(problem, operand, arrays.elements(operand)));
        let sources = Sources { input: &input, residual: &residual, gradient: &gradient };
        let results = Results { first: first.dense(), second: second.dense() };
        let saved = (arrays.elements(Operand::Statistics), arrays.elements(Operand::GradientSums));
        let stages = Stages::new(self.level, problem, sources, saved);
        let parameter_sums =
            stages.run(Unwritten { results, moments, sums, first_element: 0, first_set: 0 });
        first.finish();
        second.finish();

        update_running(problem, moments, &mut arrays);
        write_parameter_gradient(&parameter_sums, 0, arrays.take_mut(Operand::GradBias));
        write_parameter_gradient(&parameter_sums, 1, arrays.take_mut(Operand::GradScale));
    }
}

/// A tensor's elements without gaps.
fn read<'a, T: Element>(
    problem: &Problem,
    operand: Operand,
    array: &'a [T],
) -> std::borrow::Cow<'a, [T]> {
    let Some(need) = problem.needs.get(operand).filter(|_| !array.is_empty()) else {
        return Default::default();
    };
    if !need.view.has_gaps() {
        return array[need.view.offset..need.view.extent].into();
    }
    let len = problem.geometry.size.len();
    let mut dense = Vec::with_capacity(len);
    need.view.contiguous_parts(0..len).for_each(|(_, part)| dense.extend_from_slice(&array[part]));
    dense.into()
}

/// A result, with a dense stand-in if it has gaps.
struct Written<'a, T> {
    array: &'a mut [T],
    view: Option<&'a View>,
    stand_in: Vec<T>,
}

impl<'a, T: Element> Written<'a, T> {
    fn new(problem: &'a Problem, operand: Operand, array: &'a mut [T], in_place: bool) -> Self {
        let view = problem.needs.get(operand).map(|need| &need.view);
        let stand_in = match view.filter(|view| view.has_gaps()) {
            Some(_) if in_place => read(problem, operand, array).into_owned(),
            Some(_) => bytemuck::zeroed_vec(problem.geometry.size.len()),
            None => Vec::new(),
        };
        Self { array, view, stand_in }
    }

    fn dense(&mut self) -> &mut [T] {
        match self.view {
            Some(view) if !view.has_gaps() => &mut self.array[view.offset..view.extent],
            _ => &mut self.stand_in,
        }
    }

    fn finish(self) {
        for (start, part) in
            self.view.iter().flat_map(|view| view.contiguous_parts(0..self.stand_in.len()))
        {
            let len = part.len();
            self.array[part].copy_from_slice(&self.stand_in[start..][..len]);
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

/// The sums are by sample if either parameter is. One that is not adds up its samples here.
fn write_parameter_gradient(sums: &Subarray<Sums>, which: usize, gradient: &mut [f32]) {
    let len = gradient.len();
    for (index, gradient) in gradient.iter_mut().enumerate() {
        *gradient =
            sums.values[index..].iter().step_by(len).map(|sums| sums[which]).sum::<f64>() as f32;
    }
}
