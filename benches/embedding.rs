//! What it costs to live in an app: recording, large tensors, and many shapes.

mod shared;

use std::time::{Duration, Instant};

use gpunorm::{Buffers, DType, GpuNorm, Layer, Layout, Pass, Slices, Strategy, TensorDesc, wgpu};
use shared::case::{self, Case, Kind};
use shared::rig::{Recorder, Rig};
use shared::timing::{Timer, medians, on_host};

fn main() {
    let gpu = shared::gpu();
    let benchmarks: [(_, fn(&GpuNorm)); 3] =
        [("recording", recording), ("scaling", scaling), ("growth", growth)];
    benchmarks
        .into_iter()
        .filter(|(name, _)| shared::is_selected(name))
        .for_each(|(_, run)| run(&gpu));
}

/// A layer's dispatches against as many hand-written ones, each with its own pipeline.
fn recording(gpu: &GpuNorm) {
    let case = Case::new(Kind::Instance, DType::F32, Layout::Nhwc, &[1, 32, 256, 192]);
    let data = case.data();
    let rig = Rig::new(gpu, &case, &data, 0).unwrap();
    let (plan, layer) = rig.layer(Strategy::Split).unwrap();
    let by_hand: Vec<_> = (0..plan.dispatches()).map(|_| rig.copy()).collect();
    // wgpu only notes commands until `finish`, which validates and encodes them.
    let time = |recorders: &[Recorder], calls: usize| {
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        let start = Instant::now();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        (0..calls).flat_map(|_| recorders).for_each(|record| record(&mut pass, 0));
        drop(pass);
        let _commands = encoder.finish();
        start.elapsed()
    };
    let layer = [layer];
    let micros = medians(
        &mut [
            Box::new(|calls| time(&by_hand, calls)) as Timer,
            Box::new(|calls| time(&layer, calls)),
        ],
        31,
    );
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
    let mut timers = [100, 1000].map(|megabytes| {
        let tensor = TensorDesc::nchw(DType::F32, [1, megabytes, 250_000]);
        let input: Vec<f32> = (0..megabytes * 250_000).map(|index| (index % 1013) as f32).collect();
        let mut output = input.clone();
        on_host(move || {
            _ = gpu
                .run_blocking(
                    &Layer::instance(),
                    &tensor,
                    Pass::Forward,
                    Slices::new(&input).output(&mut output),
                )
                .unwrap()
        })
    });
    let micros = medians(&mut timers, 5);
    let [small, large] = [micros[0] / 100.0, micros[1] / 1000.0];
    println!(
        "scaling: {small:.0} µs per MB at 100 MB, {large:.0} at 1 GB, ratio {:.2}",
        large / small
    );
}

/// Pipelines and resident memory while 100,000 different shapes are planned and bound.
fn growth(gpu: &GpuNorm) {
    let buffer = gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 64 << 20,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    });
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
        // An app submits every frame, which is when wgpu frees what was dropped.
        if count % 100 == 0 {
            gpu.queue().submit([]);
            gpu.device().poll(wgpu::PollType::wait_indefinitely()).unwrap();
        }
        if count % 20_000 == 0 {
            let resident = memory_stats::memory_stats()
                .map_or(f64::NAN, |stats| stats.physical_mem as f64 / 1e6);
            let each = std::mem::take(&mut spent).as_secs_f64() * 1e6 / 20_000.0;
            println!(
                "growth: {count} plans, {} pipelines, {resident:.0} MB resident, {each:.0} µs to plan and bind",
                gpu.pipeline_count()
            );
        }
    }
}
