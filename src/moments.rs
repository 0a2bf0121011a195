//! The statistics record.

use crate::{Error, Result};

/// The mean and variance of one set of elements, in a form that merges without losing accuracy.
///
/// The mean is `pivot + offset`, kept apart because one `f32` is off by up to 5e-4 at a mean of
/// 10,000. Statistics buffers on the GPU hold the same 16 bytes per set. All zeros is the empty
/// set. RMS norm records a mean of 0, so its "variance" is the mean square.
///
/// ```
/// use gpunorm::Moments;
///
/// let left = Moments { count: 2, pivot: 1.0, offset: 1.0, m2: 2.0 }; // 1, 3
/// let right = Moments { count: 2, pivot: 5.0, offset: 1.0, m2: 2.0 }; // 5, 7
/// let whole = left.merge(right)?;
/// assert_eq!((whole.mean(), whole.variance()), (4.0, 5.0));
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Moments {
    /// How many elements there are.
    pub count: u32,
    /// A number near the mean.
    pub pivot: f32,
    /// The mean less the pivot.
    pub offset: f32,
    /// The sum of squared distances from the mean.
    pub m2: f32,
}

impl Moments {
    /// The mean, or 0 for an empty set.
    #[inline]
    pub fn mean(self) -> f64 {
        f64::from(self.pivot) + f64::from(self.offset)
    }

    /// The biased variance, `m2 / count`, or 0 for an empty set.
    #[inline]
    pub fn variance(self) -> f64 {
        f64::from(self.m2) / f64::from(self.count.max(1))
    }

    /// The statistics of both sets together, such as two tiles of one image.
    ///
    /// # Errors
    /// [`Error::TooLarge`] if they have 2³² elements or more.
    pub fn merge(self, other: Self) -> Result<Self> {
        self.count.checked_add(other.count).ok_or(Error::TooLarge(TOO_MANY_IN_SET))?;
        Ok(self.join(other))
    }

    /// Chan's update, for counts that are known to fit.
    #[inline]
    pub(crate) fn join(self, other: Self) -> Self {
        if self.count == 0 || other.count == 0 {
            return if self.count == 0 { other } else { self };
        }
        let count = self.count + other.count;
        let delta = other.mean() - self.mean();
        let step = delta * f64::from(other.count) / f64::from(count);
        let m2 = f64::from(self.m2) + f64::from(other.m2) + delta * step * f64::from(self.count);
        Self::around(count, self.mean() + step, m2)
    }

    #[inline]
    pub(crate) fn around(count: u32, mean: f64, m2: f64) -> Self {
        let pivot = mean as f32;
        Self { count, pivot, offset: (mean - f64::from(pivot)) as f32, m2: m2 as f32 }
    }
}

pub(crate) const TOO_MANY_IN_SET: &str = "2^32 or more elements would share statistics";
