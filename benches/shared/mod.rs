//! What the benchmarks share.
#![allow(dead_code, reason = "each benchmark uses a part")]

use gpunorm::reference::{Case, Kind, workloads};
use gpunorm::{DType, GpuNorm};

pub fn gpu() -> GpuNorm {
    let gpu = GpuNorm::new().expect("this benchmark needs an adapter");
    let info = gpu.device().adapter_info();
    println!("on {} ({})", info.name, info.driver_info);
    gpu
}

/// Instance norm and batch-norm inference, in f32 and f16.
pub fn instance_and_batch_workloads() -> impl Iterator<Item = (String, Case)> {
    let all = workloads(&[DType::F32, DType::F16]).into_iter();
    let chosen = all.filter(|(_, case)| matches!(case.kind, Kind::Instance | Kind::Batch));
    chosen.map(|(name, case)| (name, Case { saves_statistics: false, ..case }))
}

/// Whether the words after `cargo bench --` leave this name in.
pub fn is_selected(name: &str) -> bool {
    std::env::args().skip(1).filter(|word| !word.starts_with('-')).all(|word| name.contains(&word))
}
