//! Instance norm of an RGBA8 frame, beside converting it to f32, normalizing that and converting it back.

mod shared;

use gpunorm::reference::{host_micros, parallel_copy};
use gpunorm::wgpu::util::DeviceExt;
use gpunorm::wgpu::{self, TextureFormat::Rgba8Unorm};
use gpunorm::{Buffers, CpuNorm, DType, GpuNorm, Layer, Operand, Pass, Slices, TensorDesc, Turns};
use rayon::prelude::*;

fn main() {
    let gpu = shared::is_selected("gpu").then(shared::gpu);
    let layer = Layer::instance().scale(0.2).bias(0.5);
    for [width, height] in [[3840, 2160], [1280, 720], [320, 201]] {
        for is_cut_out in [false, true] {
            let mut rng = fastrand::Rng::with_seed(0);
            let alpha = |index| if is_cut_out && index % width < width / 2 { 0 } else { 255 };
            let pixel = |index| [rng.u8(..), rng.u8(..), rng.u8(..), alpha(index)];
            let rgba: Vec<u8> = (0..width * height).flat_map(pixel).collect();
            println!("{width}x{height}{}, µs", if is_cut_out { ", half transparent" } else { "" });
            gpu.iter().for_each(|gpu| on_gpu(gpu, &layer, &rgba, width, height));
            if shared::is_selected("cpu") {
                on_cpu(&layer, &rgba, width, height);
            }
        }
    }
}

/// The first is the route through f32.
fn print(names: &[&str], micros: &[f64]) {
    for (name, time) in names.iter().zip(micros) {
        println!("  {name:<28} {time:>9.0} {:>6.2}", time / micros[0]);
    }
}

fn on_cpu(layer: &Layer, rgba: &[u8], width: u32, height: u32) {
    const CHUNK: usize = 1 << 16;
    let (cpu, pixels) = (CpuNorm::new(), TensorDesc::pixels(Rgba8Unorm, width, height));
    let shape = [1, height as usize, width as usize, 4];
    let (floats, planar) = (
        TensorDesc::nhwc(DType::F32, shape),
        TensorDesc::nchw(DType::F16, [1, 3, shape[1], shape[2]]),
    );
    let [mut converted, mut direct, mut copied] = [(); 3].map(|()| rgba.to_vec());
    let (mut wide, mut model) =
        (vec![0f32; rgba.len()], vec![gpunorm::f16::ZERO; rgba.len() / 4 * 3]);
    // Taking alpha for a fourth colour is the quickest way through f32, though it is wrong.
    let mut through_f32 = || {
        wide.par_chunks_mut(CHUNK).zip(rgba.par_chunks(CHUNK)).for_each(|(to, from)| {
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = f32::from(from) * (1.0 / 255.0));
        });
        cpu.run(layer, &floats, Pass::Forward, Slices::in_place(&mut wide)).unwrap();
        converted.par_chunks_mut(CHUNK).zip(wide.par_chunks(CHUNK)).for_each(|(to, from)| {
            // Beside 2²³ the last bit is worth 1, and unlike a cast this is vectorized.
            let narrow =
                |value: f32| ((255.0 * value).clamp(0.0, 255.0) + 8_388_608.0).to_bits() as u8;
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = narrow(from));
        });
    };
    let mut as_bytes =
        || cpu.run(layer, &pixels, Pass::Forward, Slices::new(rgba).output(&mut direct)).unwrap();
    let (given, planar) = (Layer::batch([0.5; 3], [0.1; 3]), planar.input_pixels(Rgba8Unorm));
    let mut to_model = || {
        cpu.run(
            &given,
            &planar,
            Pass::Forward,
            Slices::new(rgba).writes(Operand::Output, &mut model),
        )
        .unwrap()
    };
    let mut copy = || parallel_copy(rgba, &mut copied);
    let micros = host_micros(
        Turns::rounds(15),
        &mut [&mut through_f32, &mut as_bytes, &mut to_model, &mut copy],
    );
    print(&["CPU, through f32", "CPU, bytes", "CPU, given, to planar f16", "CPU, copy"], &micros);
}

fn on_gpu(gpu: &GpuNorm, layer: &Layer, rgba: &[u8], width: u32, height: u32) {
    let (device, queue) = (gpu.device(), gpu.queue());
    let [frame, result] =
        [wgpu::TextureUsages::TEXTURE_BINDING, wgpu::TextureUsages::STORAGE_BINDING].map(|usage| {
            let descriptor = wgpu::TextureDescriptor {
                label: None,
                size: wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
                mip_level_count: 1,
                sample_count: 1,
                dimension: wgpu::TextureDimension::D2,
                format: Rgba8Unorm,
                usage,
                view_formats: &[],
            };
            device
                .create_texture_with_data(queue, &descriptor, Default::default(), rgba)
                .create_view(&Default::default())
        });
    let [planes, bytes, other_bytes] = [&rgba.repeat(3), rgba, rgba].map(|contents| {
        device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage: wgpu::BufferUsages::STORAGE,
        })
    });
    let module = device.create_shader_module(wgpu::include_wgsl!("convert.wgsl"));
    let [widen, narrow] =
        [("widen", 0, &frame), ("narrow", 2, &result)].map(|(name, binding, view)| {
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &module,
                entry_point: Some(name),
                compilation_options: Default::default(),
                cache: None,
            });
            let entries = &[
                (binding, wgpu::BindingResource::TextureView(view)),
                (1, planes.as_entire_binding()),
            ]
            .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource });
            let layout = &pipeline.get_bind_group_layout(0);
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries,
            });
            move |pass: &mut wgpu::ComputePass<'_>| {
                pass.set_pipeline(&pipeline);
                pass.set_bind_group(0, &group, &[]);
                pass.dispatch_workgroups(width / 64, height, 1);
            }
        });
    let [on_floats, on_textures, on_bytes] = [
        (
            TensorDesc::nchw(DType::F32, [1, 3, height as usize, width as usize]),
            Buffers::in_place(&planes),
        ),
        (TensorDesc::texture(Rgba8Unorm, width, height), Buffers::new(&frame).output(&result)),
        (TensorDesc::pixels(Rgba8Unorm, width, height), Buffers::new(&bytes).output(&other_bytes)),
    ]
    .map(|(tensor, buffers)| {
        gpu.bind(&gpu.plan(layer, &tensor, Pass::Forward).unwrap(), &buffers).unwrap()
    });
    let time = async |index: usize, calls: usize| {
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for _ in 0..calls {
            match index {
                0 => {
                    widen(&mut pass);
                    on_floats.record_in_pass(&mut pass);
                    narrow(&mut pass);
                }
                1 => on_textures.record_in_pass(&mut pass),
                _ => on_bytes.record_in_pass(&mut pass),
            }
        }
        drop(pass);
        let (commands, start) = (encoder.finish(), std::time::Instant::now());
        queue.submit([commands]);
        device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        Ok(start.elapsed())
    };
    let micros = pollster::block_on(Turns::rounds(5).median_micros(3, time)).unwrap();
    print(&["GPU, through f32", "GPU, textures", "GPU, bytes in buffers"], &micros);
}
