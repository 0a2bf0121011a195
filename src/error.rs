//! Everything that can go wrong.

use crate::{DType, Operand};

/// The result of every call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Bad input is found before anything is written.
///
/// ```
/// # use gpunorm::*;
/// let tensor = TensorDesc::nchw(DType::F32, [1, 3, 8]);
/// let error = Layer::instance().bias([0.0, 1.0]).validate(&tensor).unwrap_err();
/// assert!(matches!(error, Error::Length { operand: Operand::Bias, .. }));
/// assert_eq!(error.to_string(), "bias has 2 elements, but needs 3");
/// ```
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// The tensor has too few axes for the layer.
    #[error("the tensor has rank {rank}, but this needs at least {least} axes")]
    Rank { rank: usize, least: usize },
    /// The first normalized axis does not exist.
    #[error("axis {axis} is out of range for a tensor of rank {rank}")]
    Axis { axis: isize, rank: usize },
    /// The normalized axes are not next to each other.
    #[error("the axes {0:?} must be one or more adjacent ones, each named once")]
    AxesApart(Vec<isize>),
    /// A parameter's shape does not broadcast to the tensor's.
    #[error(
        "{operand} has shape {shape:?}, which does not fit a tensor of {tensor:?}; give {channels:?}, or \
         the tensor's shape with 1 for each axis that it does not vary along"
    )]
    Shape { operand: Operand, shape: Vec<usize>, channels: Vec<usize>, tensor: Vec<usize> },
    /// A flat list is longer than the normalized axes.
    #[error(
        "{operand} has {actual} values, but the normalized axes have {expected}; to vary it along other \
         axes too, give its shape, as in `Param::from(values).shape([heads, {expected}])`"
    )]
    NeedsShape { operand: Operand, expected: usize, actual: usize },
    /// The groups do not divide the channels.
    #[error("{channels} channels cannot be divided into {groups} groups")]
    Groups { groups: usize, channels: usize },
    /// Epsilon is negative or not finite.
    #[error("eps must be finite and not negative, but is {0}")]
    Epsilon(f32),
    /// Momentum, or the weight of a frame, is outside 0 to 1.
    #[error("momentum, or a frame's weight, must be between 0 and 1")]
    Momentum,
    /// A running variance is negative, or a given one so negative that adding epsilon leaves it so.
    #[error("channel {channel} has the negative variance {var}")]
    NegativeVariance { channel: usize, var: f32 },
    /// A backward pass was given statistics of other elements than its sums cover.
    #[error(
        "set {set} has statistics of {statistics} elements, but gradient sums over {sums}; with merged \
         statistics, run `Pass::GradientSums`, merge its results too, and run `Pass::BackwardWithSums`"
    )]
    CountMismatch { set: usize, statistics: usize, sums: usize },
    /// The activation's slope or bounds make no sense.
    #[error("bad activation: {0}")]
    Activation(&'static str),
    /// Batch statistics need at least two values.
    #[error("batch norm in training needs more than one value per channel")]
    OneValuePerChannel,
    /// A valid length is longer than the axis.
    #[error("sample {sample} has length {length}, but the axis has {positions} positions")]
    LengthPastAxis { sample: usize, length: u32, positions: usize },
    /// The strides do not describe a tensor.
    #[error("bad strides: {0}")]
    Strides(&'static str),
    /// A size overflows, or is past one of the documented limits.
    #[error("too large: {0}")]
    TooLarge(&'static str),
    /// An option has no meaning for this layer or pass.
    #[error("{operand} {reason}")]
    Unsupported { operand: Operand, reason: &'static str },
    /// A slice's type is not its tensor's.
    #[error(
        "a tensor is described as {described}, but its slice holds {given}; `TensorDesc::with_dtype` gives each its own type"
    )]
    ElementType { described: DType, given: DType },
    /// A slice or parameter has the wrong number of elements.
    #[error("{operand} has {actual} elements, but needs {expected}")]
    Length { operand: Operand, expected: usize, actual: usize },
    /// The pass needs an operand that was not given.
    #[error("{0} is needed, but was not given")]
    Missing(Operand),
    /// An operand was given that the layer and pass do not use.
    #[error("{0} was given, but {cause}", cause = why_unused(*.0))]
    Unused(Operand),
    /// A buffer was made without `BufferUsages::STORAGE`, or without `COPY_SRC` for a read-back.
    #[error("the buffer for {operand} lacks the usage {usage:?}")]
    BufferUsage { operand: Operand, usage: wgpu::BufferUsages },
    /// An image has a format that no kernel reads or writes.
    #[error(
        "{operand} is {format:?}; convert it to 8-bit unorm or a 16- or 32-bit float, with 1, 2 or 4 channels"
    )]
    PixelFormat { operand: Operand, format: wgpu::TextureFormat },
    /// The tensor's channels are not an image's colours.
    #[error(
        "{operand} is {format:?}, so the tensor needs {colours} channels, but it has {channels}; alpha is not a channel"
    )]
    Colours { operand: Operand, format: wgpu::TextureFormat, colours: usize, channels: usize },
    /// A texture has another format than its tensor.
    #[error(
        "{operand} is described as {described:?}, but its texture is {actual:?}; describe it by the texture's format"
    )]
    TextureFormat { operand: Operand, described: wgpu::TextureFormat, actual: wgpu::TextureFormat },
    /// A texture has another width and height than its tensor.
    #[error(
        "{operand} is described as {described:?} pixels, but its texture has {actual:?}; plan again for that size"
    )]
    TextureSize { operand: Operand, described: [usize; 2], actual: [usize; 2] },
    /// A texture was made without the usage that its binding needs.
    #[error("the texture for {operand} lacks the usage {usage:?}; {cure}", cure = cure_for(*usage))]
    TextureUsage { operand: Operand, usage: wgpu::TextureUsages },
    /// A buffer, or the given slice of it, is too short.
    #[error("the buffer for {operand} has {actual} bytes, but needs {expected}")]
    BufferTooShort { operand: Operand, expected: u64, actual: u64 },
    /// A buffer slice starts at an offset that the device cannot bind, or bytes on the host at one
    /// that does not suit their elements.
    #[error("the buffer for {operand} starts at {offset}, which is not a multiple of {alignment}")]
    Misaligned { operand: Operand, offset: u64, alignment: u64 },
    /// Two operands share bytes in a way that would spoil one of them.
    #[error("the buffers for {0} and {1} overlap")]
    Overlap(Operand, Operand),
    /// A buffer belongs to another device than this context's.
    #[error("a buffer was made on another device than this context's")]
    ForeignBuffer,
    /// The device is below the least limits, or below those that the plan was made for.
    #[error("the device's limits are too low: {0}")]
    Limits(&'static str),
    /// A text is not a [`Choice`](crate::Choice).
    #[error(
        "{0:?} is not a strategy, a preset, or a field of `Tuning` with a whole number, as in workgroup=128"
    )]
    Choice(String),
    /// No adapter was found.
    #[error("no GPU adapter: {0}")]
    NoAdapter(String),
    /// The device ran out of memory.
    #[error("the GPU is out of memory")]
    OutOfMemory,
    /// The device was lost or destroyed.
    #[error("the GPU device was lost")]
    DeviceLost,
    /// wgpu or the driver refused something.
    #[error("the GPU refused the work: {0}")]
    Device(String),
}

fn cure_for(usage: wgpu::TextureUsages) -> &'static str {
    if usage == wgpu::TextureUsages::STORAGE_BINDING {
        "create it with that, or if its format cannot have it, write an `Rgba8Unorm` texture and draw that"
    } else {
        "create it with that"
    }
}

fn why_unused(operand: Operand) -> &'static str {
    match operand {
        Operand::Scale
        | Operand::Bias
        | Operand::Mean
        | Operand::Var
        | Operand::BroadcastAddend => {
            "the layer does not declare it as `Param::Buffer(dtype)`, or this pass does not read it"
        }
        Operand::Lengths => "the layer does not declare them as `Lengths::Buffer`",
        Operand::Addend => "the layer lacks `.addend()`",
        Operand::Residual => "the layer lacks `.residual()`, or this pass does not read it",
        Operand::Sum | Operand::GradSum => "the layer lacks `.sum()`, or this pass does not use it",
        Operand::GradAddend | Operand::GradBroadcastAddend => {
            "the layer lacks that addend or `.addend_gradients()`, or this pass does not write it"
        }
        Operand::GradInput | Operand::GradResidual | Operand::GradScale | Operand::GradBias => {
            "the pass's `Gradients` do not ask for it"
        }
        _ => "this layer and pass do not use it; `Layer::operands` lists what they do",
    }
}
