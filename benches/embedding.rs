//! What it costs to live in an app: binding, recording, large tensors, and many shapes.

mod shared;

use std::time::{Duration, Instant};

use gpunorm::reference::{Case, Kind, host_micros};
use gpunorm::{
    Aliasing, Bound, Buffers, DType, GpuNorm, Layer, Layout, Operand, Pass, Plan, Rig, Slices,
    Strategy, TensorDesc, Turns, wgpu,
};

fn main() {
    let gpu = shared::gpu();
    let benchmarks: [(_, fn(&GpuNorm)); 4] =
        [("binding", binding), ("recording", recording), ("scaling", scaling), ("growth", growth)];
    benchmarks
        .into_iter()
        .filter(|(name, _)| shared::is_selected(name))
        .for_each(|(_, run)| run(&gpu));
}

fn buffer(gpu: &GpuNorm, size: u64, usage: wgpu::BufferUsages) -> wgpu::Buffer {
    gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}

/// An app submits every frame, which is when wgpu frees what was dropped.
fn end_frame(gpu: &GpuNorm) {
    gpu.queue().submit([]);
    gpu.device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
}

/// Makes a plan's bind groups as an app would that had written the kernels itself.
fn by_hand(gpu: &GpuNorm, plan: &Plan) -> impl Fn([&wgpu::Buffer; 2]) + use<> {
    let (device, program) = (gpu.device().clone(), plan.program(&Aliasing::default()));
    let layouts: Vec<_> = program
        .into_iter()
        .map(|dispatch| {
            let source = wgpu::ShaderSource::Wgsl(
                dispatch.shader.wgsl(device.adapter_info().backend).into(),
            );
            let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: None,
                layout: None,
                module: &device
                    .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            });
            (pipeline.get_bind_group_layout(0), dispatch.bindings)
        })
        .collect();
    let uniform = buffer(gpu, 4096, wgpu::BufferUsages::UNIFORM);
    let [constants, scratch] = [0; 2].map(|_| buffer(gpu, 1 << 20, wgpu::BufferUsages::STORAGE));
    move |[input, output]| {
        for (layout, bindings) in &layouts {
            let entry = |index: usize| {
                let (binding, buffer) =
                    match bindings.get(index).map(|own| (own.index, own.operand)) {
                        None => (0, &uniform),
                        Some((binding, Operand::Input)) => (binding, input),
                        Some((binding, Operand::Output)) => (binding, output),
                        Some((binding, Operand::Scratch)) => (binding, &scratch),
                        Some((binding, _)) => (binding, &constants),
                    };
                wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() }
            };
            let entries = &std::array::from_fn::<_, 5, _>(entry)[..=bindings.len()];
            drop(device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries,
            }));
        }
    }
}

/// New buffers and new lengths for a prepared layer, against making its bind groups by hand. Dropping
/// counts on both sides.
fn binding(gpu: &GpuNorm) {
    type Tensor = fn(usize) -> TensorDesc;
    let layers: [(_, _, Tensor); 2] = [
        ("a decoder's RMS norm", Layer::rms(-1).scale(vec![1.0; 576]), |length| {
            TensorDesc::nchw(DType::F16, [512 + length, 576])
        }),
        ("split instance norm", Layer::instance().scale(vec![1.0; 4]), |length| {
            TensorDesc::nchw(DType::F32, [1, 4, 100_000 + 4 * length])
        }),
    ];
    let tensors = [0; 64].map(|_| buffer(gpu, 2 << 20, wgpu::BufferUsages::STORAGE));
    for (name, layer, tensor) in layers {
        let prepared = gpu.prepare(gpu.plan(&layer, &tensor(0), Pass::Forward).unwrap()).unwrap();
        let (plan, by_hand) = (prepared.plan(), by_hand(gpu, prepared.plan()));
        let time = async |contender, calls| {
            let mut spent = Duration::ZERO;
            for frame in (0..calls).step_by(256) {
                let start = Instant::now();
                for call in frame..calls.min(frame + 256) {
                    let [x, y] = [0, 1].map(|next| &tensors[(2 * call + next) % tensors.len()]);
                    match contender {
                        0 => by_hand([x, y]),
                        1 => drop(prepared.bind(&Buffers::new(x).output(y))?),
                        2 | 3 => {
                            let length = if contender == 2 { call } else { call / 64 } % 256;
                            let longer = prepared.replan(&tensor(length), Pass::Forward)?;
                            drop(longer.bind(&Buffers::new(x).output(y))?);
                        }
                        _ => drop(gpu.bind(plan, &Buffers::new(x).output(y))?),
                    }
                }
                spent += start.elapsed();
                end_frame(gpu);
            }
            Ok(spent)
        };
        let micros = pollster::block_on(Turns::rounds(31).median_micros(5, time)).unwrap();
        let [buffers, length, shared, unprepared] =
            [1, 2, 3, 4].map(|index| micros[index] / micros[0]);
        println!(
            "binding {name}, {} bind groups: {:.2} µs by hand; over that, new buffers {buffers:.2}, a new length {length:.2}, one that 64 layers share {shared:.2}, unprepared {unprepared:.2}",
            plan.dispatches(),
            micros[0],
        );
    }
}

/// A layer's dispatches against as many hand-written ones, each with its own pipeline.
fn recording(gpu: &GpuNorm) {
    let tensor = TensorDesc::nhwc(DType::F32, [1, 256, 192, 32]);
    let plan = gpu
        .with_strategy(Strategy::Split)
        .plan(&Layer::instance(), &tensor, Pass::Forward)
        .unwrap();
    let rig = Rig::new(gpu, &plan, 0).unwrap();
    let by_hand: Vec<Bound> = (0..plan.dispatches()).flat_map(|_| rig.copy().unwrap()).collect();
    let contenders = [by_hand, rig.bind(&plan, &Aliasing::default()).unwrap()];
    // wgpu only notes commands until `finish`, which validates and encodes them.
    let time = async |index: usize, calls: usize| {
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        let start = Instant::now();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        (0..calls)
            .flat_map(|_| &contenders[index])
            .for_each(|bound| bound.record_in_pass(&mut pass));
        drop(pass);
        let _commands = encoder.finish();
        Ok(start.elapsed())
    };
    let micros = pollster::block_on(Turns::rounds(31).median_micros(2, time)).unwrap();
    println!(
        "recording {} dispatches: {:.2} µs, by hand {:.2} µs, ratio {:.2}",
        plan.dispatches(),
        micros[1],
        micros[0],
        micros[1] / micros[0]
    );
}

/// Time per byte through host slices, at 1 GB against 100 MB.
fn scaling(gpu: &GpuNorm) {
    let [mut small, mut large] = [100, 1000].map(|megabytes| {
        let tensor = TensorDesc::nchw(DType::F32, [1, megabytes, 250_000]);
        let input: Vec<f32> = (0..megabytes * 250_000).map(|index| (index % 1013) as f32).collect();
        let mut output = input.clone();
        move || {
            _ = gpu
                .run_blocking(
                    &Layer::instance(),
                    &tensor,
                    Pass::Forward,
                    Slices::new(&input).output(&mut output),
                )
                .unwrap()
        }
    });
    let micros = host_micros(Turns::rounds(5), &mut [&mut small, &mut large]);
    let [small, large] = [micros[0] / 100.0, micros[1] / 1000.0];
    println!(
        "scaling: {small:.0} µs per MB at 100 MB, {large:.0} at 1 GB, ratio {:.2}",
        large / small
    );
}

/// Pipelines and resident memory while 100,000 different shapes are planned and bound.
fn growth(gpu: &GpuNorm) {
    let buffer = buffer(gpu, 64 << 20, wgpu::BufferUsages::STORAGE);
    let (mut rng, mut spent) = (fastrand::Rng::with_seed(0), Duration::ZERO);
    for count in 1..=100_000 {
        let layout = if rng.bool() { Layout::Nchw } else { Layout::Nhwc };
        let plane = 2f64.powf(14.0 * rng.f64()) as usize;
        let tensor = Case::new(
            Kind::Instance,
            DType::F32,
            layout,
            &[1 + count % 7, rng.usize(1..=128), plane],
        )
        .tensor();
        let start = Instant::now();
        let plan = gpu.plan(&Layer::instance(), &tensor, Pass::Forward).unwrap();
        gpu.bind(&plan, &Buffers::in_place(&buffer)).unwrap();
        spent += start.elapsed();
        if count % 100 == 0 {
            end_frame(gpu);
        }
        if count % 20_000 == 0 {
            let resident = memory_stats::memory_stats()
                .map_or(f64::NAN, |stats| stats.physical_mem as f64 / 1e6);
            let each = std::mem::take(&mut spent).as_secs_f64() * 1e6 / 20_000.0;
            println!(
                "growth: {count} plans, {} pipelines, {resident:.0} MB resident, {each:.0} µs to plan and bind",
                gpu.compiled_shaders().len()
            );
        }
    }
}
