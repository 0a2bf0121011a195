#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs, clippy::missing_errors_doc)]

#[cfg(feature = "cpu")]
mod auto;
#[cfg(feature = "cpu")]
mod cpu;
mod element;
mod error;
mod geometry;
mod gpu;
mod layer;
mod moments;
mod pass;
mod problem;
mod slices;
mod tensor;

pub use half::{bf16, f16};
pub use wgpu;

pub use element::{DType, Element};
pub use error::{Error, Result};
pub use gpu::{Bound, BufferRange, Buffers, GpuNorm, Plan, Strategy, Target};
#[doc(hidden)]
pub use gpu::{ShaderVariant, shader_variants};
pub use layer::{Activation, Layer, Lengths, Param, Running};
pub use moments::Moments;
pub use pass::{Gradients, Operand, Pass};
pub use slices::Slices;
pub use tensor::{Layout, TensorDesc};
#[cfg(feature = "cpu")]
pub use {auto::AutoNorm, cpu::CpuNorm};
