//! The engine on WebGPU. Frames go from one canvas to another through textures, and nothing is read back.

use std::cell::RefCell;

use gpunorm::wgpu::util::{TextureBlitter, TextureBlitterBuilder};
use gpunorm::wgpu::{self, BufferUsages, TextureUsages};
use gpunorm::{Bound, Buffers, GpuNorm, Layer, Pass, TensorDesc};
use wasm_bindgen::prelude::*;
use web_sys::HtmlCanvasElement as Canvas;

use crate::{FORMAT, FRAME_WEIGHT, NEUTRAL};

#[wasm_bindgen]
pub struct GpuEngine {
    gpu: GpuNorm,
    surface: wgpu::Surface<'static>,
    blitter: TextureBlitter,
    style: wgpu::Buffer,
    latest: wgpu::Buffer,
    smoothed: wgpu::Buffer,
    frames: RefCell<Option<Frames>>,
}

/// What is made once for each size of frame.
struct Frames {
    input: wgpu::Texture,
    result: wgpu::TextureView,
    steps: [Bound; 3],
}

#[wasm_bindgen]
impl GpuEngine {
    /// Results are shown on `canvas`. `on_lost` is called if the device is lost.
    pub async fn open(canvas: Canvas, on_lost: js_sys::Function) -> Result<GpuEngine, JsError> {
        let gpu = GpuNorm::request().await?;
        let device = gpu.device();
        device.set_device_lost_callback(move |_, _| _ = on_lost.call0(&JsValue::NULL));
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
        let surface = instance.create_surface(wgpu::SurfaceTarget::Canvas(canvas))?;
        // A canvas wants its colours multiplied by alpha.
        let blitter = TextureBlitterBuilder::new(device, FORMAT)
            .blend_state(wgpu::BlendState::ALPHA_BLENDING)
            .build();
        let [style, latest, smoothed] = [(); 3].map(|()| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: size_of_val(&NEUTRAL) as u64,
                usage: BufferUsages::STORAGE | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            })
        });
        Ok(Self { gpu, surface, blitter, style, latest, smoothed, frames: RefCell::default() })
    }

    /// Without a picture, the style is neutral.
    pub fn style(&self, picture: Option<Canvas>) -> Result<(), JsError> {
        let Some(picture) = picture else {
            self.gpu.queue().write_buffer(&self.style, 0, bytemuck::cast_slice(&NEUTRAL));
            return Ok(());
        };
        let texture = self.texture_for(&picture);
        self.upload(picture, &texture);
        let mut encoder = self.gpu.device().create_command_encoder(&Default::default());
        self.measure(&texture, &self.style)?.record(&mut encoder);
        self.gpu.queue().submit([encoder.finish()]);
        Ok(())
    }

    /// After a cut, earlier frames are forgotten. `on_done` is called when the GPU has finished.
    pub fn draw(
        &self,
        frame: Canvas,
        is_cut: bool,
        on_done: js_sys::Function,
    ) -> Result<(), JsError> {
        let mut frames = self.frames.borrow_mut();
        frames.take_if(|own| {
            (own.input.width(), own.input.height()) != (frame.width(), frame.height())
        });
        let Frames { input, result, steps } = match &mut *frames {
            Some(frames) => frames,
            none => none.insert(self.frames_for(&frame)?),
        };
        self.upload(frame, input);
        let mut encoder = self.gpu.device().create_command_encoder(&Default::default());
        if is_cut {
            encoder.clear_buffer(&self.smoothed, 0, None);
        }
        steps.iter().for_each(|step| step.record(&mut encoder));
        let wgpu::CurrentSurfaceTexture::Success(shown) = self.surface.get_current_texture() else {
            return Err(JsError::new("the canvas cannot be drawn on"));
        };
        self.blitter.copy(
            self.gpu.device(),
            &mut encoder,
            result,
            &shown.texture.create_view(&Default::default()),
        );
        self.gpu.queue().submit([encoder.finish()]);
        self.gpu.queue().on_submitted_work_done(move || _ = on_done.call0(&JsValue::NULL));
        Ok(())
    }

    /// A table of split against fused, beside a copy.
    pub fn speeds(&self) -> js_sys::Promise {
        let gpu = self.gpu.clone();
        wasm_bindgen_futures::future_to_promise(async move {
            Ok(gpunorm::reference::speeds(&gpu).await.map_err(JsError::from)?.into())
        })
    }
}

impl GpuEngine {
    fn texture_for(&self, canvas: &Canvas) -> wgpu::Texture {
        self.gpu.device().create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: wgpu::Extent3d {
                width: canvas.width(),
                height: canvas.height(),
                depth_or_array_layers: 1,
            },
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: FORMAT,
            // A copy from a canvas may be drawn.
            usage: TextureUsages::TEXTURE_BINDING
                | TextureUsages::STORAGE_BINDING
                | TextureUsages::COPY_DST
                | TextureUsages::RENDER_ATTACHMENT,
            view_formats: &[],
        })
    }

    fn upload(&self, canvas: Canvas, texture: &wgpu::Texture) {
        let source = wgpu::ExternalImageSource::HTMLCanvasElement(canvas);
        self.gpu.queue().copy_external_image_to_texture(
            &wgpu::CopyExternalImageSourceInfo {
                source,
                origin: wgpu::Origin2d::ZERO,
                flip_y: false,
            },
            texture.as_image_copy().to_tagged(wgpu::PredefinedColorSpace::Srgb, false),
            texture.size(),
        );
    }

    fn measure(
        &self,
        texture: &wgpu::Texture,
        statistics: &wgpu::Buffer,
    ) -> gpunorm::Result<Bound> {
        let tensor = TensorDesc::texture(FORMAT, texture.width(), texture.height());
        let plan = self.gpu.plan(&Layer::instance(), &tensor, Pass::Statistics)?;
        self.gpu.bind(&plan, &Buffers::new(texture).statistics(statistics))
    }

    fn frames_for(&self, frame: &Canvas) -> gpunorm::Result<Frames> {
        let (gpu, width, height) = (&self.gpu, frame.width(), frame.height());
        self.surface.configure(
            gpu.device(),
            &wgpu::SurfaceConfiguration {
                usage: TextureUsages::RENDER_ATTACHMENT,
                format: FORMAT,
                width,
                height,
                present_mode: wgpu::PresentMode::Fifo,
                desired_maximum_frame_latency: 2,
                alpha_mode: wgpu::CompositeAlphaMode::PreMultiplied,
                color_space: Default::default(),
                view_formats: Vec::new(),
            },
        );
        let (input, result) =
            (self.texture_for(frame), self.texture_for(frame).create_view(&Default::default()));
        let restyle = gpu.plan(
            &Layer::instance().style(),
            &TensorDesc::texture(FORMAT, width, height),
            Pass::Normalize,
        )?;
        let buffers =
            Buffers::new(&input).statistics(&self.smoothed).style(&self.style).output(&result);
        let steps = [
            self.measure(&input, &self.latest)?,
            gpu.smooth_statistics(&self.smoothed, &self.latest, 3, FRAME_WEIGHT)?,
            gpu.bind(&restyle, &buffers)?,
        ];
        Ok(Frames { input, result, steps })
    }
}
