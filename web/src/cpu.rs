//! The engine for browsers without WebGPU, on the bytes of an `ImageData`.

use gpunorm::{CpuNorm, Layer, Moments, Pass, Slices, TensorDesc};
use wasm_bindgen::Clamped;
use wasm_bindgen::prelude::*;

use crate::{FORMAT, FRAME_WEIGHT, NEUTRAL};

/// A layer's default, which `Layer::style` adds to the style's variance too.
const EPS: f32 = 1e-5;

#[wasm_bindgen]
#[derive(Default)]
pub struct CpuEngine {
    style: Option<[Moments; 3]>,
    smoothed: [Moments; 3],
}

fn measure(rgba: &[u8], tensor: &TensorDesc) -> gpunorm::Result<[Moments; 3]> {
    let mut colours = [Moments::default(); 3];
    let slices = Slices::new(rgba).statistics_out(&mut colours);
    CpuNorm::new().run(&Layer::instance(), tensor, Pass::Statistics, slices)?;
    Ok(colours)
}

#[wasm_bindgen]
impl CpuEngine {
    #[wasm_bindgen(constructor)]
    pub fn new() -> Self {
        Self::default()
    }

    /// Without pixels, the style is neutral.
    pub fn style(&mut self, rgba: Option<Vec<u8>>, width: u32, height: u32) -> Result<(), JsError> {
        let tensor = TensorDesc::pixels(FORMAT, width, height);
        self.style = rgba.map(|rgba| measure(&rgba, &tensor)).transpose()?;
        Ok(())
    }

    /// After a cut, earlier frames are forgotten.
    pub fn draw(
        &mut self,
        mut rgba: Vec<u8>,
        width: u32,
        height: u32,
        is_cut: bool,
    ) -> Result<Clamped<Vec<u8>>, JsError> {
        let tensor = TensorDesc::pixels(FORMAT, width, height);
        for (smoothed, latest) in self.smoothed.iter_mut().zip(measure(&rgba, &tensor)?) {
            *smoothed = if is_cut { latest } else { smoothed.smooth(latest, FRAME_WEIGHT) };
        }
        let style = self.style.unwrap_or(NEUTRAL);
        let layer = Layer::instance()
            .scale(style.map(|colour| (colour.variance() as f32 + EPS).sqrt()))
            .bias(style.map(|colour| colour.mean() as f32));
        CpuNorm::new().run(
            &layer,
            &tensor,
            Pass::Normalize,
            Slices::in_place(&mut rgba).statistics(&self.smoothed),
        )?;
        Ok(Clamped(rgba))
    }
}
