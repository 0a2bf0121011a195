//! Moves one PNG's colour statistics onto another, by adaptive instance norm (AdaIN).
//!
//! `cargo run --release --example adain -- content.png style.png result.png`
//!
//! The result has 8-bit samples, the content's alpha, and none of its metadata.

use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, bail, ensure};
use gpunorm::wgpu::TextureFormat;
use gpunorm::{AutoNorm, Layer, Moments, Pass, Slices, TensorDesc};

struct Image {
    width: u32,
    height: u32,
    rgba: Vec<u8>,
}

impl Image {
    fn open(path: &str) -> Result<Self> {
        let mut decoder = png::Decoder::new(BufReader::new(File::open(path)?));
        decoder.set_transformations(
            png::Transformations::normalize_to_color8() | png::Transformations::ALPHA,
        );
        let mut reader = decoder.read_info()?;
        let mut rgba = vec![0; reader.output_buffer_size().context("the image is too large")?];
        let info = reader.next_frame(&mut rgba)?;
        rgba.truncate(info.buffer_size());
        if info.color_type == png::ColorType::GrayscaleAlpha {
            rgba =
                rgba.chunks(2).flat_map(|pixel| [0, 0, 0, 1].map(|index| pixel[index])).collect();
        }
        Ok(Self { width: info.width, height: info.height, rgba })
    }

    fn tensor(&self) -> TensorDesc {
        TensorDesc::pixels(TextureFormat::Rgba8Unorm, self.width, self.height)
    }

    fn save(&self, path: &str) -> Result<()> {
        let mut encoder = png::Encoder::new(File::create(path)?, self.width, self.height);
        encoder.set_color(png::ColorType::Rgba);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&self.rgba)?;
        Ok(writer.finish()?)
    }
}

/// The statistics of a picture's red, green and blue. Fully transparent pixels do not count.
fn colours_of(norm: &AutoNorm, path: &str) -> Result<[Moments; 3]> {
    let (image, mut colours) = (Image::open(path)?, [Moments::default(); 3]);
    let slices = Slices::new(&image.rgba).statistics_out(&mut colours);
    norm.run_blocking(&Layer::instance(), &image.tensor(), Pass::Statistics, slices)?;
    ensure!(colours[0].count > 0, "the image is wholly transparent");
    Ok(colours)
}

fn main() -> Result<()> {
    let [_, content, style, result] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give three files: content.png style.png result.png");
    };
    let norm = AutoNorm::new();
    let wanted = colours_of(&norm, style).context(style.clone())?;
    let adain = Layer::instance()
        .scale(wanted.map(|colour| colour.variance().sqrt() as f32))
        .bias(wanted.map(|colour| colour.mean() as f32));

    let mut image = Image::open(content).context(content.clone())?;
    norm.run_blocking(&adain, &image.tensor(), Pass::Forward, Slices::in_place(&mut image.rgba))?;
    image.save(result).context(result.clone())
}
