//! What the demo page calls: instance norm of an image's colours, on WebGPU.

use gpunorm::{DType, GpuNorm, Layer, Pass, Slices, TensorDesc};
use wasm_bindgen::Clamped;
use wasm_bindgen::prelude::*;

/// Each channel ends up around mid-grey, with 2.5 standard deviations either way before it clips.
const MEAN: f32 = 128.0;
const DEVIATION: f32 = 50.0;

/// An open WebGPU device.
#[wasm_bindgen]
pub struct Normalizer(GpuNorm);

#[wasm_bindgen]
impl Normalizer {
    /// Fails if the browser offers no adapter.
    pub async fn open() -> Result<Normalizer, JsError> {
        Ok(Self(GpuNorm::request().await?))
    }

    /// Takes and returns the bytes of an `ImageData`.
    pub async fn normalize(
        &self,
        rgba: Clamped<Vec<u8>>,
        width: usize,
        height: usize,
    ) -> Result<Clamped<Vec<u8>>, JsError> {
        let layer = Layer::instance().scale(DEVIATION).bias(MEAN);
        // The strides step over alpha, which therefore stays as it is.
        let colours = TensorDesc::nhwc(DType::F32, [1, height, width, 3])
            .strides(0, [rgba.len(), width * 4, 4, 1]);
        let mut pixels: Vec<f32> = rgba.iter().map(|&byte| byte.into()).collect();
        self.0.run(&layer, &colours, Pass::Forward, Slices::in_place(&mut pixels)).await?;
        // The cast saturates.
        Ok(Clamped(pixels.iter().map(|value| value.round() as u8).collect()))
    }
}
