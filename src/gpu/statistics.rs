//! Combines statistics that stay on the GPU.

use crate::{Bound, BufferRange, Buffers, Error, GpuNorm, Operand, Plan, Result};

impl GpuNorm {
    /// What merges `len` records of `part` into those of `total` each time it is recorded, as
    /// [`Moments::merge`](crate::Moments::merge) does on the host. Zeros are empty records, so a cleared
    /// buffer starts again. A total of 2³² elements or more gets a variance of NaN.
    ///
    /// # Errors
    /// As for [`bind`](Self::bind).
    pub fn merge_statistics(
        &self,
        total: impl Into<BufferRange>,
        part: impl Into<BufferRange>,
        len: usize,
    ) -> Result<Bound> {
        self.blend(total.into(), part.into(), len, None)
    }

    /// What moves `len` records of `smoothed` towards those of `frame` each time it is recorded, as
    /// [`Moments::smooth`](crate::Moments::smooth) does on the host. A cleared buffer starts again.
    ///
    /// # Errors
    /// [`Error::Momentum`] unless the weight is from 0 to 1, or as for [`bind`](Self::bind).
    pub fn smooth_statistics(
        &self,
        smoothed: impl Into<BufferRange>,
        frame: impl Into<BufferRange>,
        len: usize,
        weight: f32,
    ) -> Result<Bound> {
        if !(0.0..=1.0).contains(&weight) {
            return Err(Error::Momentum);
        }
        self.blend(smoothed.into(), frame.into(), len, Some(weight))
    }

    fn blend(
        &self,
        running: BufferRange,
        new: BufferRange,
        len: usize,
        weight: Option<f32>,
    ) -> Result<Bound> {
        let buffers =
            Buffers::from_iter([(Operand::Statistics, new), (Operand::RunningStatistics, running)]);
        self.bind(&Plan::blend(len, weight, &self.target)?, &buffers)
    }
}
