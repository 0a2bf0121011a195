//! The library's side of the browser test: its shaders, and layers to compare with f64.

use gpunorm::reference::{Check, checks, shader_catalogue, texture_checks};
use gpunorm::{Choice, DType, GpuNorm, Layer, Pass, TensorDesc, Tuning, wgpu};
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
    let portable = shader_catalogue()
        .into_iter()
        .filter(|shader| !shader.flags().contains(&"subgroups".into()));
    portable
        .map(|shader| Shader {
            name: format!("{shader:?}"),
            source: shader.wgsl(wgpu::Backend::BrowserWebGpu),
        })
        .collect()
}

/// The checks, on an open device.
#[wasm_bindgen]
pub struct Suite {
    gpu: GpuNorm,
    checks: Vec<Check>,
}

#[wasm_bindgen]
impl Suite {
    pub async fn open() -> Result<Suite, JsError> {
        let gpu = GpuNorm::request().await?;
        // The adapter may be SwiftShader, but the kernels to try are those that users' GPUs get.
        let choice = Choice { tuning: Tuning::DISCRETE, ..gpu.target().choice() };
        let features = gpu.device().features();
        let formats = texture_checks(|format| format.guaranteed_format_features(features));
        Ok(Self {
            gpu: gpu.with_choice(choice),
            checks: checks(true).into_iter().chain(formats).collect(),
        })
    }

    pub fn names(&self) -> Vec<String> {
        self.checks.iter().map(ToString::to_string).collect()
    }

    /// Throws unless the check passes.
    pub async fn run(&self, index: usize) -> Result<(), JsError> {
        self.checks[index].on_gpu(&self.gpu).await.map(drop).map_err(|fault| JsError::new(&fault))
    }

    /// The microseconds of each candidate that the tuner times.
    pub async fn tune(&self) -> Result<Vec<f64>, JsError> {
        let (tensor, budget) =
            (TensorDesc::nchw(DType::F32, [64, 256]), std::time::Duration::from_secs(1));
        let tuned = self.gpu.tune(&Layer::rms(-1), &tensor, Pass::Forward, budget).await?;
        Ok(tuned.candidates.iter().map(|candidate| candidate.micros).collect())
    }
}
