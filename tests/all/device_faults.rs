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
