//! Normalizes a picture on every frame, on eframe's own device, and shows the result with no read-back.
//!
//! In this folder: `cargo run --release --example app [picture.png]`

use anyhow::{Context, Result};
use eframe::egui::{self, load::SizedTexture};
use eframe::egui_wgpu::RenderState;
use gpunorm::wgpu::util::DeviceExt;
use gpunorm::wgpu::{self, BufferUsages, TextureUsages};
use gpunorm::{Bound, Buffers, DType, GpuNorm, Layer, Param, Pass, TensorDesc};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbaImage};

const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba8Unorm;

struct App {
    gpu: GpuNorm,
    layer: Bound,
    /// Each colour's spread and mean, and the buffers from which the layer reads them.
    wanted: [([f32; 3], wgpu::Buffer); 2],
    before_and_after: [SizedTexture; 2],
}

impl App {
    fn new(state: &RenderState, picture: DynamicImage) -> Result<Self> {
        let RenderState { device, queue, renderer, .. } = state;
        let most = device.limits().max_texture_dimension_2d;
        let is_too_large = picture.width().max(picture.height()) > most;
        let picture =
            if is_too_large { picture.thumbnail(most, most) } else { picture }.into_rgba8();
        let (width, height) = picture.dimensions();
        let [before, after] =
            [TextureUsages::empty(), TextureUsages::STORAGE_BINDING].map(|more| {
                let descriptor = wgpu::TextureDescriptor {
                    label: None,
                    size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
                    mip_level_count: 1,
                    sample_count: 1,
                    dimension: wgpu::TextureDimension::D2,
                    format: FORMAT,
                    usage: TextureUsages::TEXTURE_BINDING | more,
                    view_formats: &[],
                };
                device
                    .create_texture_with_data(queue, &descriptor, Default::default(), &picture)
                    .create_view(&Default::default())
            });
        let wanted = [[0.2; 3], [0.5; 3]].map(|values| {
            let (contents, usage) =
                (bytemuck::bytes_of(&values), BufferUsages::STORAGE | BufferUsages::COPY_DST);
            (
                values,
                device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
                    label: None,
                    contents,
                    usage,
                }),
            )
        });

        let gpu = GpuNorm::from_device(device, queue)?;
        let layer =
            Layer::instance().scale(Param::Buffer(DType::F32)).bias(Param::Buffer(DType::F32));
        let plan = gpu.plan(&layer, &TensorDesc::texture(FORMAT, width, height), Pass::Forward)?;
        let layer = gpu.bind(
            &plan,
            &Buffers::new(&before).output(&after).scale(&wanted[0].1).bias(&wanted[1].1),
        )?;

        let before_and_after = [before, after].map(|view| {
            let id =
                renderer.write().register_native_texture(device, &view, wgpu::FilterMode::Linear);
            SizedTexture::new(id, [width as f32, height as f32])
        });
        Ok(Self { gpu, layer, wanted, before_and_after })
    }
}

impl eframe::App for App {
    fn ui(&mut self, ui: &mut egui::Ui, _: &mut eframe::Frame) {
        egui::CentralPanel::default().show(ui, |ui| {
            egui::Grid::new("sliders").show(ui, |ui| {
                for (name, (values, buffer)) in ["Spread", "Mean"].into_iter().zip(&mut self.wanted)
                {
                    ui.strong(name);
                    for (colour, value) in ["red", "green", "blue"].into_iter().zip(&mut *values) {
                        ui.label(colour);
                        ui.add(egui::Slider::new(value, 0.0..=1.0));
                    }
                    ui.end_row();
                    self.gpu.queue().write_buffer(buffer, 0, bytemuck::bytes_of(values));
                }
            });
            ui.columns(2, |columns| {
                for (ui, (name, texture)) in columns
                    .iter_mut()
                    .zip(["Before", "After"].into_iter().zip(self.before_and_after))
                {
                    ui.label(name);
                    ui.add(egui::Image::new(texture).shrink_to_fit());
                }
            });
        });
        // eframe submits its drawing after this, to the same queue.
        let mut encoder = self.gpu.device().create_command_encoder(&Default::default());
        self.layer.record(&mut encoder);
        self.gpu.queue().submit([encoder.finish()]);
    }
}

/// Upright, and on white, because egui takes colours to be multiplied by alpha.
fn open(path: &str) -> Result<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    let mut page = RgbaImage::from_pixel(picture.width(), picture.height(), [255; 4].into());
    image::imageops::overlay(&mut page, &picture, 0, 0);
    Ok(page.into())
}

/// Faint waves in a blue haze.
fn sample() -> DynamicImage {
    let pixel = |x: u32, y: u32| {
        let wave =
            |length: f32| 14.0 * ((y as f32 + 40.0 * (x as f32 / length).sin()) / length).sin();
        [130.0 + wave(50.0), 160.0 + wave(70.0), 195.0 + wave(110.0), 255.0]
            .map(|value| value as u8)
            .into()
    };
    RgbaImage::from_fn(640, 400, pixel).into()
}

fn main() -> Result<()> {
    let picture =
        std::env::args().nth(1).map_or_else(|| Ok(sample()), |path| open(&path).context(path))?;
    let viewport = egui::ViewportBuilder::default().with_inner_size([900.0, 380.0]);
    let create = |context: &eframe::CreationContext| {
        let state = context.wgpu_render_state.as_ref().context("eframe is not on wgpu")?;
        Ok(Box::new(App::new(state, picture)?) as _)
    };
    Ok(eframe::run_native(
        "gpunorm",
        eframe::NativeOptions { viewport, ..Default::default() },
        Box::new(create),
    )?)
}
