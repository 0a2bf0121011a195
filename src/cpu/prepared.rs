//! A layer that is checked and scheduled once.

use fearless_simd::Level;

use super::schedule::Schedule;
use super::stages;
use crate::host_arrays::HostArrays;
use crate::problem::Problem;
use crate::{Element, Layer, Pass, Result, Slices, TensorDesc};

/// A pass of a layer on one shape, from [`CpuNorm::prepare`](crate::CpuNorm::prepare). A call checks only
/// its slices, which matters for tensors of a few kilobytes.
///
/// ```
/// # use gpunorm::*;
/// let token = TensorDesc::dense(DType::F32, [1, 4]);
/// let norm = CpuNorm::new().prepare(&Layer::rms(-1).eps(0.0), &token, Pass::Forward)?;
/// for mut x in [[2f32; 4], [8.0; 4]] {
///     norm.run(Slices::in_place(&mut x))?;
///     assert_eq!(x, [1.0; 4]);
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CpuPrepared {
    level: Level,
    pub(super) problem: Problem,
    schedule: Schedule,
}

impl CpuPrepared {
    pub(super) fn new(
        level: Level,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
    ) -> Result<Self> {
        let problem = Problem::new(layer, tensor, pass)?;
        Ok(Self { level, schedule: Schedule::new(&problem), problem })
    }

    /// Runs the pass.
    ///
    /// # Errors
    /// Whatever is wrong with the slices, before anything is written.
    #[inline]
    pub fn run<T: Element>(&self, mut slices: Slices<'_, T>) -> Result<()> {
        self.run_with(self.level, &self.problem.layer, &mut slices.arrays)
    }

    /// Takes the parameters' values from `layer`. A schedule suits every instruction set.
    ///
    /// Not generic, so that the kernels are compiled once, with this crate's optimization level.
    #[inline(never)]
    pub(super) fn run_with(
        &self,
        level: Level,
        layer: &Layer,
        arrays: &mut HostArrays,
    ) -> Result<()> {
        arrays.check(&self.problem)?;
        stages::run(level, &self.problem, &self.schedule, layer, arrays);
        Ok(())
    }
}
