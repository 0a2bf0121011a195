//! The conventions for running statistics.

/// How running statistics follow the batch's: `running = (1 - weight) * running + weight * batch`.
///
/// ```
/// # use gpunorm::*;
/// let layer = Layer::batch_training().running(Running::pytorch(0.25));
/// let (mut x, mut mean, mut var) = ([3f32, 5.0], [0.0], [1.0]);
/// let slices = Slices::in_place(&mut x).running(&mut mean, &mut var);
/// CpuNorm::new().run(&layer, &TensorDesc::nchw(DType::F32, [2, 1]), Pass::Forward, slices)?;
/// assert_eq!((mean, var), ([1.0], [1.25]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Running {
    /// The weight of the batch, from 0 to 1.
    pub weight: f32,
    /// Whether the batch's variance is divided by `count - 1` rather than `count`.
    pub unbiased: bool,
}

impl Running {
    /// PyTorch's convention: `momentum` weighs the batch, and the variance is unbiased.
    pub fn pytorch(momentum: f32) -> Self {
        Self { weight: momentum, unbiased: true }
    }

    /// ONNX's convention: `momentum` weighs the old value, and the variance is biased.
    pub fn onnx(momentum: f32) -> Self {
        Self { weight: 1.0 - momentum, unbiased: false }
    }
}

impl Default for Running {
    /// PyTorch's default: a momentum of 0.1.
    fn default() -> Self {
        Self::pytorch(0.1)
    }
}
