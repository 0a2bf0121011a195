//! What the benchmarks share with the command line's `bench`.
#![allow(dead_code, unused_imports, reason = "each benchmark uses a part")]

#[path = "../../src/bin/gpunorm/case/mod.rs"]
pub mod case;
#[path = "../../src/bin/gpunorm/bench/read_back.rs"]
pub mod read_back;
#[path = "../../src/bin/gpunorm/bench/rig.rs"]
pub mod rig;
#[path = "../../src/bin/gpunorm/bench/timing.rs"]
pub mod timing;
pub mod workloads;

use gpunorm::{GpuNorm, wgpu};

/// A context with the adapter's limits, and timestamps if it has them.
pub fn gpu() -> GpuNorm {
    let adapter =
        pollster::block_on(GpuNorm::find_adapter()).expect("this benchmark needs an adapter");
    let required_features =
        GpuNorm::useful_features(&adapter) | (adapter.features() & wgpu::Features::TIMESTAMP_QUERY);
    let descriptor = wgpu::DeviceDescriptor {
        required_features,
        required_limits: adapter.limits(),
        ..Default::default()
    };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
        .expect("the adapter's own limits are allowed");
    println!("on {} ({})", adapter.get_info().name, adapter.get_info().driver_info);
    GpuNorm::from_device(&device, &queue).expect("the adapter should have compute shaders")
}

/// Whether the words after `cargo bench --` leave this name in.
pub fn is_selected(name: &str) -> bool {
    std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| name.contains(&word))
}
