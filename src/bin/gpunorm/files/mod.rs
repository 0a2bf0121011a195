//! Tensor files: `.npy`, `.npz`, `.safetensors`, and the index of a sharded checkpoint.

mod read;
mod tensor;
mod write;

pub use tensor::{Number, Stored, Tensor};
pub use write::{Named, Output};

fn has_extension(path: &str, extension: &str) -> bool {
    path.to_ascii_lowercase().ends_with(extension)
}
