//! The functions that can follow a layer in the same pass.

/// A function applied to each result. All of them keep NaN.
///
/// ```
/// # use gpunorm::*;
/// let layer = Layer::layer(-1).eps(0.0).activation(Activation::LeakyRelu(0.25));
/// let tensor = TensorDesc::nchw(DType::F32, [2]);
/// let y = CpuNorm::new().normalize(&layer, &tensor, &[1f32, 3.0])?;
/// assert_eq!(y, [-0.25, 1.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `z`
    #[default]
    Identity,
    /// `max(z, 0)`
    Relu,
    /// `z` if positive, otherwise `z` times this slope.
    LeakyRelu(f32),
    /// `z` held between these bounds. ReLU6 is `Clamp(0.0, 6.0)`.
    Clamp(f32, f32),
    /// `z / (1 + exp(-z))`
    Silu,
    /// `z * (1 + erf(z / sqrt(2))) / 2`
    Gelu,
    /// `z * (1 + tanh(sqrt(2 / π) * (z + 0.044715 * z³))) / 2`
    GeluTanh,
}
