//! Layers on seeded random data, with their answers in `f64`. It needs the feature `reference`.
//!
//! `gpunorm check` and `bench`, the tests and the benchmarks all use it, and so can the tests of an
//! integration. It may change in any release.
//!
//! ```
//! use gpunorm::reference::{Case, Kind, Outcome, Reference};
//! use gpunorm::{DType, GpuNorm, Layout};
//!
//! let case = Case::new(Kind::Group(2), DType::F16, Layout::Nhwc, &[2, 8, 5, 5]).with_backward();
//! let data = case.data();
//! let outcome = pollster::block_on(Outcome::of(&case, &data, &GpuNorm::new()?))?;
//! assert!(Reference::new(&case, &data).verify(&outcome).is_ok());
//! # Ok::<(), gpunorm::Error>(())
//! ```
#![allow(missing_docs, clippy::missing_errors_doc, reason = "most names are the library's own")]

mod arrays;
mod buffers;
mod case;
mod catalogue;
mod checks;
mod exact;
mod host_timing;
mod outcome;
mod picture;
mod placement;
mod records;
mod shapes;
mod speeds;
mod textures;
mod workloads;

pub use arrays::{Arrays, BackEnd};
pub use buffers::{Arrangement, on_buffers, read_buffer};
pub use case::{Addend, Affine, Case, Data, EARLIER_GRADIENT};
pub use catalogue::shader_catalogue;
pub use checks::{Check, checks, sampler, slice_checks, texture_checks};
pub use exact::Reference;
pub use host_timing::{host_micros, parallel_copy};
pub use outcome::Outcome;
pub use picture::{Picture, Store};
pub use placement::{Gaps, Placements, Spacing};
pub use shapes::{Kind, Shapes, broadcast_address};
pub use speeds::speeds;
pub use textures::read_texture;
pub use workloads::workloads;
