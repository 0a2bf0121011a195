//! Instance, batch, group, layer, RMS and L2 normalization, forward and backward, on any GPU that wgpu
//! reaches and on the CPU.
//!
//! ```
//! use gpunorm::{DType, GpuNorm, Layer, TensorDesc};
//!
//! let gpu = GpuNorm::new()?;
//! let tensor = TensorDesc::nchw(DType::F32, [1, 2, 2]);
//! let layer = Layer::instance().scale([1.0, 2.0]).eps(0.0);
//! let y = gpu.normalize_blocking(&layer, &tensor, &[1.0f32, 3.0, 10.0, 30.0])?;
//! assert!(y.iter().zip([-1.0, 1.0, -2.0, 2.0]).all(|(y, expected)| (y - expected).abs() < 1e-5));
//! # Ok::<(), gpunorm::Error>(())
//! ```
//!
//! - A [`Layer`], a [`TensorDesc`] and a [`Pass`] describe the work.
//! - [`GpuNorm::normalize`] and [`GpuNorm::run`] do it on host [`Slices`].
//! - [`GpuNorm::plan`], [`GpuNorm::bind`] and [`Bound::record`] put it into your own command
//!   encoder, on your own [`Buffers`], which may be textures.
//! - [`GpuNorm::prepare`] makes binding cheap, [`GpuNorm::tune`] finds the fastest plan on your
//!   device, and [`Plan::program`] gives a plan to an executor of your own.
//! - With the default feature `cpu`, `CpuNorm` does it with SIMD, and `AutoNorm` holds either.
//!
//! The manual is in the crate's `docs` folder. The design follows the Arm Compute Library,
//! torch-xpu-ops and rten.

#![deny(unsafe_code)]
#![warn(missing_docs, clippy::missing_errors_doc)]

mod activation;
#[cfg(feature = "cpu")]
mod auto;
#[cfg(feature = "cpu")]
mod cpu;
mod element;
mod error;
mod geometry;
mod gpu;
mod gradient_sums;
mod host_arrays;
mod layer;
mod moments;
mod operand;
mod param;
mod pass;
mod pixels;
mod plan;
mod problem;
#[cfg(feature = "reference")]
pub mod reference;
mod running;
mod slices;
mod tensor;
mod turns;
mod view;

pub use half::{bf16, f16};
pub use wgpu;

pub use activation::Activation;
pub use element::{DType, Element};
pub use error::{Error, Result};
pub use gpu::{
    Bound, BufferRange, Buffers, Candidate, GpuNorm, Prepared, Resource, Rig, TextureRange, Tuned,
};
pub use gradient_sums::GradientSums;
pub use layer::Layer;
pub use moments::Moments;
pub use operand::{Access, Operand, OperandDesc};
pub use param::{Lengths, Param, Shaped};
pub use pass::{Gradients, Pass};
pub use plan::{Aliasing, Binding, Choice, Dispatch, Plan, Shader, Strategy, Target, Tuning};
pub use running::Running;
pub use slices::Slices;
pub use tensor::{Layout, TensorDesc};
pub use turns::Turns;
#[cfg(feature = "cpu")]
pub use {
    auto::AutoNorm,
    cpu::{CpuNorm, CpuPrepared},
};

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/embedding.md"), include_str!("../docs/pictures.md"))]
struct Manual;
