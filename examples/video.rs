//! Gives hazy frames the colours of another picture, in textures, with one submission for each frame.
//!
//! `cargo run --release --example video [strip.png]`
//!
//! The statistics are smoothed, so that a balloon that drifts in does not make the whole frame jump. Nothing
//! comes back to the host until the end, when the file gets the style, the last frame and its result.

use anyhow::Result;
use gpunorm::wgpu::util::DeviceExt;
use gpunorm::wgpu::{self, BufferUsages, TextureFormat, TextureUsages};
use gpunorm::{Buffers, GpuNorm, Layer, Moments, Pass, TensorDesc};

const FORMAT: TextureFormat = TextureFormat::Rgba8Unorm;
const SIZE: wgpu::Extent3d = wgpu::Extent3d { width: 320, height: 200, depth_or_array_layers: 1 };
const ROW: wgpu::TexelCopyBufferLayout = wgpu::TexelCopyBufferLayout {
    offset: 0,
    bytes_per_row: Some(4 * SIZE.width),
    rows_per_image: None,
};
const FRAMES: u32 = 30;

fn main() -> Result<()> {
    let gpu = GpuNorm::new()?;
    let (device, queue) = (gpu.device(), gpu.queue());
    let texture = |usage| {
        device.create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: SIZE,
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: FORMAT,
            usage,
            view_formats: &[],
        })
    };
    let [painting, frame] =
        [(); 2].map(|()| texture(TextureUsages::TEXTURE_BINDING | TextureUsages::COPY_DST));
    let result = texture(TextureUsages::STORAGE_BINDING | TextureUsages::COPY_SRC);
    let buffer = |contents, usage| {
        device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage,
        })
    };
    let empty = [Moments::default(); 3];
    let [style, latest, smoothed] = [(); 3].map(|()| {
        buffer(bytemuck::cast_slice(&empty), BufferUsages::STORAGE | BufferUsages::COPY_SRC)
    });

    // Plan and bind once.
    let tensor = TensorDesc::texture(FORMAT, SIZE.width, SIZE.height);
    let measure = gpu.plan(&Layer::instance(), &tensor, Pass::Statistics)?;
    let restyle = gpu.plan(&Layer::instance().style(), &tensor, Pass::Normalize)?;
    let measure_style = gpu.bind(&measure, &Buffers::new(&painting).statistics(&style))?;
    let each_frame = [
        gpu.bind(&measure, &Buffers::new(&frame).statistics(&latest))?,
        gpu.smooth_statistics(&smoothed, &latest, 3, 0.1)?,
        gpu.bind(
            &restyle,
            &Buffers::new(&frame).statistics(&smoothed).style(&style).output(&result),
        )?,
    ];

    queue.write_texture(painting.as_image_copy(), &paint(sunset), ROW, SIZE);
    let mut pixels = Vec::new();
    for time in 0..FRAMES {
        pixels = paint(|x, y| hills(x, y, time as f32 / FRAMES as f32));
        queue.write_texture(frame.as_image_copy(), &pixels, ROW, SIZE);
        let mut encoder = device.create_command_encoder(&Default::default());
        if time == 0 {
            measure_style.record(&mut encoder);
        }
        each_frame.iter().for_each(|step| step.record(&mut encoder));
        queue.submit([encoder.finish()]);
    }

    for (name, statistics) in [("last frame", &latest), ("smoothed", &smoothed), ("style", &style)]
    {
        let colours = pollster::block_on(gpu.read_statistics(statistics, 3))?;
        println!(
            "{name}: mean colour {:.3?}",
            Vec::from_iter(colours.into_iter().map(Moments::mean))
        );
    }
    if let Some(path) = std::env::args().nth(1) {
        let restyled = pollster::block_on(gpunorm::reference::read_texture(&gpu, &result, 0, 0))?;
        save_side_by_side(&path, [&paint(sunset), &pixels, &restyled])?;
    }
    Ok(())
}

/// `colour` takes coordinates from 0 to 1.
fn paint(colour: impl Fn(f32, f32) -> [f32; 3]) -> Vec<u8> {
    let pixel = |index: u32| {
        let (x, y) = (index % SIZE.width, index / SIZE.width);
        let [red, green, blue] =
            colour(x as f32 / SIZE.width as f32, y as f32 / SIZE.height as f32);
        [red, green, blue, 1.0].map(|value| (255.0 * value).round() as u8)
    };
    (0..SIZE.width * SIZE.height).flat_map(pixel).collect()
}

fn sunset(x: f32, y: f32) -> [f32; 3] {
    let light = 1.0 - y + 0.06 * (9.0 * x + 14.0 * y).sin();
    [0.25 + 0.85 * light, 0.05 + 0.7 * light * light, 0.3 + 0.1 * light]
}

fn hills(x: f32, y: f32, time: f32) -> [f32; 3] {
    let is_below =
        |ridge: &f32| y > 0.4 + 0.14 * ridge + 0.06 * (8.0 * x + (2.1 + time) * ridge).sin();
    let clear = match [3.0, 2.0, 1.0, 0.0].into_iter().find(is_below) {
        _ if (1.6 * (x - 0.9 * time + 0.2)).hypot(y - 0.2) < 0.11 => [1.0, 1.0, 0.7],
        Some(ridge) => [0.5 - 0.13 * ridge, 0.5 - 0.1 * ridge, 0.6 - 0.17 * ridge],
        None => [0.4 + y, 0.55 + 0.7 * y, 0.9 - 0.3 * y],
    };
    std::array::from_fn(|channel| 0.22 * clear[channel] + [0.45, 0.53, 0.62][channel])
}

fn save_side_by_side(path: &str, images: [&[u8]; 3]) -> Result<()> {
    let row = 4 * SIZE.width as usize;
    let rows = (0..SIZE.height as usize).flat_map(|y| images.map(|image| &image[y * row..][..row]));
    let mut encoder = png::Encoder::new(std::fs::File::create(path)?, 3 * SIZE.width, SIZE.height);
    encoder.set_color(png::ColorType::Rgba);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&rows.collect::<Vec<_>>().concat())?;
    Ok(writer.finish()?)
}
