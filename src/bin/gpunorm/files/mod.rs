//! Tensor files: `.npy` and `.safetensors`.

mod read;
mod write;

pub use read::{Stored, Tensor};
pub use write::{Named, Output};

fn has_extension(path: &str, extension: &str) -> bool {
    path.to_ascii_lowercase().ends_with(extension)
}
