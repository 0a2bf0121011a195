//! Tensor files: `.npy` and `.safetensors`.

mod read;
mod write;

pub use read::{Stored, Tensor};
pub use write::{Named, Output};

/// The metadata key that says what ran.
const STRATEGY_KEY: &str = "strategy";

fn has_extension(path: &str, extension: &str) -> bool {
    path.to_ascii_lowercase().ends_with(extension)
}

/// The path and the tensor's name, if the argument is `FILE.safetensors:NAME`.
fn split_name(argument: &str) -> Option<(&str, &str)> {
    const MARK: &str = ".safetensors:";
    let end = argument.to_ascii_lowercase().find(MARK)? + MARK.len();
    Some((&argument[..end - 1], &argument[end..]))
}
