//! Moves one PNG's colour statistics onto another, by adaptive instance norm (AdaIN).
//!
//! `cargo run --release --example adain -- content.png style.png result.png`
//!
//! The result has 8-bit samples, the content's alpha, and none of its metadata.

use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, bail, ensure};
use gpunorm::{Activation, DType, GpuNorm, Layer, Moments, Pass, Slices, TensorDesc};

struct Image {
    width: u32,
    height: u32,
    rgba: Vec<f32>,
}

impl Image {
    fn open(path: &str) -> Result<Self> {
        let mut decoder = png::Decoder::new(BufReader::new(File::open(path)?));
        decoder.set_transformations(
            png::Transformations::normalize_to_color8() | png::Transformations::ALPHA,
        );
        let mut reader = decoder.read_info()?;
        let mut bytes = vec![0; reader.output_buffer_size().context("the image is too large")?];
        let info = reader.next_frame(&mut bytes)?;
        let channels = if info.color_type == png::ColorType::GrayscaleAlpha {
            [0, 0, 0, 1]
        } else {
            [0, 1, 2, 3]
        };
        let pixels = bytes[..info.buffer_size()].chunks(info.color_type.samples());
        let rgba =
            pixels.flat_map(|pixel| channels.map(|channel| f32::from(pixel[channel]))).collect();
        Ok(Self { width: info.width, height: info.height, rgba })
    }

    /// The red, green and blue of each pixel. Alpha is stepped over, and stays as it is.
    fn colours(&self) -> TensorDesc {
        let pixels = self.rgba.len() / 4;
        TensorDesc::nhwc(DType::F32, [1, pixels, 3]).strides(0, [pixels * 4, 4, 1])
    }

    /// The statistics of each colour. What lies under fully transparent pixels is left out.
    fn statistics(&self, gpu: &GpuNorm) -> Result<[Moments; 3]> {
        let visible = self.rgba.chunks(4).filter(|pixel| pixel[3] > 0.0);
        let colours: Vec<f32> = visible.flat_map(|pixel| &pixel[..3]).copied().collect();
        ensure!(!colours.is_empty(), "the image is wholly transparent");
        let tensor = TensorDesc::nhwc(DType::F32, [1, colours.len() / 3, 3]);
        let mut statistics = [Moments::default(); 3];
        let slices = Slices::new(&colours).statistics_out(&mut statistics);
        gpu.run_blocking(&Layer::instance(), &tensor, Pass::Statistics, slices)?;
        Ok(statistics)
    }

    fn save(&self, path: &str) -> Result<()> {
        let mut encoder = png::Encoder::new(File::create(path)?, self.width, self.height);
        encoder.set_color(png::ColorType::Rgba);
        let bytes: Vec<u8> = self.rgba.iter().map(|value| value.round() as u8).collect();
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&bytes)?;
        Ok(writer.finish()?)
    }
}

fn main() -> Result<()> {
    let [_, content, style, result] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give three files: content.png style.png result.png");
    };
    let gpu = GpuNorm::new()?;
    let study = |path: &str| -> Result<_> {
        let image = Image::open(path)?;
        Ok((image.statistics(&gpu)?, image))
    };
    let (present, mut image) = study(content).context(content.clone())?;
    let (wanted, _) = study(style).context(style.clone())?;

    let adain = Layer::instance()
        .scale(wanted.map(|colour| colour.variance().sqrt() as f32))
        .bias(wanted.map(|colour| colour.mean() as f32))
        .activation(Activation::Clamp(0.0, 255.0));
    let colours = image.colours();
    let slices = Slices::in_place(&mut image.rgba).statistics(&present);
    gpu.run_blocking(&adain, &colours, Pass::Normalize, slices)?;
    image.save(result).context(result.clone())
}
