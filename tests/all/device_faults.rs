//! Trouble on the device comes back as an error, and the app's handlers stay in place.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpunorm::{Buffers, DType, Error, GpuNorm, Layer, Pass, TensorDesc, wgpu};

use crate::support::{buffer, new_gpu, read};

fn tensor() -> TensorDesc {
    TensorDesc::nchw(DType::F32, [1, 1, 4])
}

#[test]
fn a_destroyed_device_gives_errors() {
    let (gpu, layer) = (new_gpu(), Layer::instance());
    let lost = Arc::new(AtomicUsize::new(0));
    let counter = lost.clone();
    gpu.device().set_device_lost_callback(move |_, _| _ = counter.fetch_add(1, Ordering::SeqCst));
    let data = buffer(&gpu, &[0; 16]);
    gpu.normalize_blocking(&layer, &tensor(), &[1f32; 4]).unwrap();
    gpu.device().destroy();

    // The first call finds buffers from before, and the second must make new ones.
    assert_eq!(gpu.normalize_blocking(&layer, &tensor(), &[1f32; 4]), Err(Error::DeviceLost));
    assert_eq!(
        pollster::block_on(gpu.normalize(&layer, &tensor(), &[1f32; 4])),
        Err(Error::DeviceLost)
    );
    let plan = gpu.plan(&layer, &tensor(), Pass::Forward).unwrap();
    assert_eq!(gpu.bind(&plan, &Buffers::in_place(&data)).err(), Some(Error::DeviceLost));
    assert_eq!(gpu.read_statistics_blocking(&data, 1), Err(Error::DeviceLost));
    _ = gpu.device().poll(wgpu::PollType::Poll);
    assert_eq!(lost.load(Ordering::SeqCst), 1);
}

#[test]
fn errors_of_ours_are_returned_and_the_apps_reach_its_handler() {
    let app = new_gpu();
    let errors = Arc::new(AtomicUsize::new(0));
    let counter = errors.clone();
    app.device().on_uncaptured_error(Arc::new(move |_| _ = counter.fetch_add(1, Ordering::SeqCst)));
    let gpu = GpuNorm::from_device(app.device(), app.queue()).unwrap();

    let destroyed = buffer(&gpu, &[0; 16]);
    destroyed.destroy();
    let plan = gpu.plan(&Layer::instance(), &tensor(), Pass::Forward).unwrap();
    assert!(matches!(gpu.bind(&plan, &Buffers::in_place(&destroyed)), Err(Error::Device(_))));
    assert_eq!(errors.load(Ordering::SeqCst), 0);
    app.queue().write_buffer(&destroyed, 0, &[0; 4]);
    assert_eq!(errors.load(Ordering::SeqCst), 1);
}

#[test]
fn a_device_without_compute_shaders_is_refused() {
    let descriptor = wgpu::DeviceDescriptor {
        required_limits: wgpu::Limits::downlevel_webgl2_defaults(),
        ..Default::default()
    };
    let (device, queue) = wgpu::Device::noop(&descriptor);
    assert!(matches!(GpuNorm::from_device(&device, &queue), Err(Error::Limits(_))));
}

#[test]
fn a_buffer_of_another_context_is_refused() {
    let [gpu, other] = [0; 2].map(|_| GpuNorm::new().unwrap());
    let (own, foreign) = (buffer(&gpu, &[7; 16]), buffer(&other, &[0; 16]));
    let plan = gpu.plan(&Layer::instance(), &tensor(), Pass::Forward).unwrap();
    assert_eq!(gpu.bind(&plan, &Buffers::in_place(&foreign)).err(), Some(Error::ForeignBuffer));
    assert_eq!(
        gpu.bind(&plan, &Buffers::new(&own).output(&foreign)).err(),
        Some(Error::ForeignBuffer)
    );
    assert_eq!(gpu.read_statistics_blocking(&foreign, 1), Err(Error::ForeignBuffer));
    assert_eq!(read(&gpu, &own), [7; 16]);
}

#[test]
fn host_memory_stays_on_the_cpu() {
    assert!(matches!(gpunorm::AutoNorm::new(), gpunorm::AutoNorm::Cpu(_)));
}

/// On llvmpipe the drawing takes seconds, and wgpu's OpenGL ends each wait after 2.1 of them.
#[test]
fn a_long_wait_is_not_a_lost_device() {
    const SLOW: &str = "
        @vertex fn corner(@builtin(vertex_index) index: u32) -> @builtin(position) vec4f {
            return vec4(vec2f(vec2(index % 2u, index / 2u)) * 4.0 - 1.0, 0.0, 1.0);
        }
        @fragment fn shade(@builtin(position) place: vec4f) -> @location(0) vec4f {
            var colour = place;
            for (var turn = 0; turn < 3000; turn++) { colour = sin(colour) + place; }
            return colour;
        }";
    // An instance of its own does not hold up the other tests. EGL does not survive its end.
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    let instance = Box::leak(Box::new(wgpu::Instance::new(descriptor)));
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    let descriptor =
        wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    let gpu = GpuNorm::from_device(&device, &queue).unwrap();
    let (records, format) = (buffer(&gpu, &[0; 16]), wgpu::TextureFormat::Rgba8Unorm);

    let source = wgpu::ShaderSource::Wgsl(SLOW.into());
    let module = &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState {
            module,
            entry_point: None,
            compilation_options: Default::default(),
            buffers: &[],
        },
        fragment: Some(wgpu::FragmentState {
            module,
            entry_point: None,
            compilation_options: Default::default(),
            targets: &[Some(format.into())],
        }),
        primitive: Default::default(),
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    });
    let texture = device.create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width: 800, height: 800, depth_or_array_layers: 1 },
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage: wgpu::TextureUsages::RENDER_ATTACHMENT,
        view_formats: &[],
    });
    let (view, mut encoder) = (
        &texture.create_view(&Default::default()),
        device.create_command_encoder(&Default::default()),
    );
    let color_attachments = &[Some(wgpu::RenderPassColorAttachment {
        view,
        depth_slice: None,
        resolve_target: None,
        ops: Default::default(),
    })];
    let mut pass = encoder
        .begin_render_pass(&wgpu::RenderPassDescriptor { color_attachments, ..Default::default() });
    pass.set_pipeline(&pipeline);
    pass.draw(0..3, 0..1);
    drop(pass);
    queue.submit([encoder.finish()]);
    assert_eq!(gpu.read_statistics_blocking(&records, 1), Ok(vec![Default::default()]));
}
