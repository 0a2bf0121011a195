//! The record of what a backward pass sums over a set.

use crate::Result;
use crate::moments::total_count;

/// What the input's gradient needs from all elements that share statistics. It is to the backward
/// pass what [`Moments`](crate::Moments) is to the forward pass, so that shards of a batch can train
/// together: [`Pass::GradientSums`](crate::Pass::GradientSums) computes it, and
/// [`Pass::BackwardWithSums`](crate::Pass::BackwardWithSums) applies it.
///
/// Buffers on the GPU hold the same 16 bytes per set. All zeros is the empty set.
///
/// ```
/// use gpunorm::GradientSums;
///
/// let whole = GradientSums::new(2, 1.0, -0.5).merge(GradientSums::new(1, 3.0, 2.0))?;
/// assert_eq!(whole, GradientSums::new(3, 4.0, 1.5));
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct GradientSums {
    /// How many elements there are.
    pub count: u32,
    /// The sum of the gradient before the activation, times the scale. RMS norm records 0.
    pub gradient: f32,
    /// The sum of the same terms, each times its normalized input.
    pub projection: f32,
    padding: u32,
}

impl GradientSums {
    /// A record with these fields.
    pub const fn new(count: u32, gradient: f32, projection: f32) -> Self {
        Self { count, gradient, projection, padding: 0 }
    }

    /// The sums over both sets together. For many, use [`merge_all`](Self::merge_all).
    ///
    /// # Errors
    /// [`Error::TooLarge`](crate::Error::TooLarge) if they have 2³² elements or more.
    pub fn merge(self, other: Self) -> Result<Self> {
        Self::merge_all([self, other])
    }

    /// The sums over any number of sets together, rounded to `f32` only once.
    ///
    /// # Errors
    /// As for [`merge`](Self::merge).
    pub fn merge_all(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let (mut count, mut gradient, mut projection) = (0, 0.0, 0.0);
        for part in parts {
            count = total_count(count, part.count)?;
            gradient += f64::from(part.gradient);
            projection += f64::from(part.projection);
        }
        Ok(Self::new(count, gradient as f32, projection as f32))
    }
}
