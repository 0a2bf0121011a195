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
    /// Each call rounds to `f32`, which adds up over hundreds of calls in a row. For many, use
    /// [`merge_all`](Self::merge_all).
    ///
    /// # Errors
    /// [`Error::TooLarge`] if they have 2³² elements or more.
    pub fn merge(self, other: Self) -> Result<Self> {
        Self::merge_all([self, other])
    }

    /// Moves the mean and the variance towards a new frame's by `weight`, so that video does not flicker.
    /// The weight is held within 0 to 1. If either record is empty or not finite, the other is the result.
    ///
    /// ```
    /// use gpunorm::Moments;
    ///
    /// let dark = Moments { count: 4, pivot: 1.0, offset: 0.0, m2: 4.0 };
    /// let flash = Moments { count: 4, pivot: 9.0, offset: 0.0, m2: 20.0 };
    /// let smoothed = Moments::default().smooth(dark, 0.25).smooth(flash, 0.25);
    /// assert_eq!((smoothed.mean(), smoothed.variance()), (3.0, 2.0));
    /// ```
    #[must_use]
    pub fn smooth(self, frame: Self, weight: f32) -> Self {
        let is_usable = |own: Self| own.count > 0 && (own.mean() + own.variance()).is_finite();
        if !is_usable(self) || !is_usable(frame) {
            return if is_usable(self) { self } else { frame };
        }
        let blend = |old: f64, new: f64| old + f64::from(weight.clamp(0.0, 1.0)) * (new - old);
        let offset = blend(self.mean(), frame.mean()) - f64::from(frame.pivot);
        let m2 = blend(self.variance(), frame.variance()) * f64::from(frame.count);
        WideMoments { offset, m2, ..frame.into() }.into()
    }

    /// The statistics of any number of sets together, rounded to `f32` only once.
    ///
    /// ```
    /// use gpunorm::Moments;
    ///
    /// let tile = Moments { count: 2, pivot: 1.0, offset: 0.0, m2: 0.1 };
    /// let whole = Moments::merge_all(std::iter::repeat_n(tile, 1_000_000))?;
    /// assert_eq!(whole.m2, 100_000.0);
    /// # Ok::<(), gpunorm::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`merge`](Self::merge).
    pub fn merge_all(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut whole = WideMoments::default();
        for part in parts {
            total_count(whole.count, part.count)?;
            whole = whole.join(part.into());
        }
        Ok(whole.into())
    }
}

/// [`Moments`] in `f64`, which can be joined one after another without drifting.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WideMoments {
    pub count: u32,
    pub pivot: f32,
    pub offset: f64,
    pub m2: f64,
}

impl WideMoments {
    /// Chan's update, for counts that are known to fit.
    #[inline]
    pub fn join(self, other: Self) -> Self {
        if self.count == 0 || other.count == 0 {
            return if self.count == 0 { other } else { self };
        }
        let count = self.count + other.count;
        let delta = (f64::from(other.pivot) - f64::from(self.pivot)) + (other.offset - self.offset);
        let step = delta * f64::from(other.count) / f64::from(count);
        let m2 = self.m2 + other.m2 + delta * step * f64::from(self.count);
        Self { count, pivot: self.pivot, offset: self.offset + step, m2 }
    }
}

impl From<Moments> for WideMoments {
    #[inline]
    fn from(Moments { count, pivot, offset, m2 }: Moments) -> Self {
        Self { count, pivot, offset: offset.into(), m2: m2.into() }
    }
}

impl From<WideMoments> for Moments {
    #[inline]
    fn from(wide: WideMoments) -> Self {
        let pivot = (f64::from(wide.pivot) + wide.offset) as f32;
        let offset = (f64::from(wide.pivot) - f64::from(pivot) + wide.offset) as f32;
        // Only a constant set has no spread at all.
        let m2 =
            if wide.m2 > 0.0 { (wide.m2 as f32).max(f32::MIN_POSITIVE) } else { wide.m2 as f32 };
        Self { count: wide.count, pivot, offset, m2 }
    }
}

/// Squares below `f32`'s smallest normal number are lost, so a computed variance plus epsilon is only
/// trusted from here on, unless the set is constant. `shaders/parts/formula.wesl` has it too.
pub(crate) const LEAST_VARIANCE: f32 = f32::from_bits(0x0a80_0000);

pub(crate) const TOO_MANY_IN_SET: &str = "2^32 or more elements would share statistics";

pub(crate) fn total_count(a: u32, b: u32) -> Result<u32> {
    a.checked_add(b).ok_or(Error::TooLarge(TOO_MANY_IN_SET))
}
