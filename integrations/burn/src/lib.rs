#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod autodiff;
mod job;
mod launch;
mod modules;
mod norm;

pub use gpunorm;
pub use job::Error;
pub use launch::is_supported;
pub use modules::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
pub use norm::Norm;
