//! The library's side of the browser test: its shaders, and layers to compare with f64.

mod buffers;
#[path = "../../../src/bin/gpunorm/case/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the command line uses the rest")]
mod case;
mod checks;

// `case` runs on a `gpunorm::AutoNorm`, which comes with the CPU back end, and that takes far longer
// to build than all the rest. So here `gpunorm` is the library with the GPU standing in for it.
extern crate self as gpunorm;
type AutoNorm = GpuNorm;

use library::*;
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = console, js_name = error)]
    fn log_error(message: &str);
}

/// Without this, a panic says only "unreachable".
#[wasm_bindgen(start)]
fn log_panics() {
    std::panic::set_hook(Box::new(|panic| log_error(&panic.to_string())));
}

#[wasm_bindgen(getter_with_clone)]
pub struct Shader {
    pub name: String,
    pub source: String,
}

/// Every module that can be picked in a browser, where wgpu offers no subgroups.
#[wasm_bindgen]
pub fn shaders() -> Vec<Shader> {
    gpunorm::shader_variants()
        .iter()
        .filter(|variant| !variant.uses_subgroups())
        .map(|variant| Shader { name: format!("{variant:?}"), source: variant.source() })
        .collect()
}

/// The checks, on an open device.
#[wasm_bindgen]
pub struct Suite {
    gpu: GpuNorm,
    checks: Vec<checks::Check>,
}

#[wasm_bindgen]
impl Suite {
    pub async fn open() -> Result<Suite, JsError> {
        let gpu = GpuNorm::request().await?;
        // The adapter may be SwiftShader, but the kernels to try are those that users' GPUs get.
        let mut target = gpu.target().clone();
        target.tuning = Tuning::DISCRETE;
        Ok(Self { gpu: gpu.with_target(target)?, checks: checks::all() })
    }

    pub fn names(&self) -> Vec<String> {
        self.checks.iter().map(ToString::to_string).collect()
    }

    /// Throws unless the check passes.
    pub async fn run(&self, index: usize) -> Result<(), JsError> {
        self.checks[index].run(&self.gpu).await.map_err(|error| JsError::new(&error.to_string()))
    }
}
