//! `bindgen MODULE.wasm FOLDER` does the job of `wasm-bindgen --target web`.
//!
//! That command must have the very version of the `wasm-bindgen` crate in the module. Sharing a lock
//! file sees to this, and builds far less than installing the command does.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [module, folder] = &args[..] else {
        return Err("usage: bindgen MODULE.wasm FOLDER".into());
    };
    wasm_bindgen_cli_support::Bindgen::new()
        .input_path(module)
        .web(true)?
        .omit_default_module_path(false)
        .generate(folder)?;
    Ok(())
}
