//! Split against fused on the workloads that fit one binding, each beside a copy of the same bytes.

mod shared;

use std::cell::LazyCell;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use gpunorm::{DType, GpuNorm, Layout, Strategy};
use shared::case::{self, Affine, Case, Kind, Reference};
use shared::rig::{Recorder, Rig};

type Candidate<'a> = (&'a str, &'a dyn Fn(&Rig) -> Recorder);

/// Times a copy, both strategies and any `extra` kernel, and checks all but the copy against f64.
fn compare(
    criterion: &mut Criterion,
    gpu: &GpuNorm,
    name: &str,
    case: &Case,
    extra: Option<Candidate>,
) {
    let data = LazyCell::new(|| case.data());
    let rig = LazyCell::new(|| {
        Rig::new(gpu, case, &data, if shared::rig::is_software(gpu) { 0 } else { 400_000_000 })
            .unwrap()
    });
    let layer = |strategy| move |rig: &Rig| rig.layer(strategy).unwrap().1;
    let (split, fused) = (layer(Strategy::Split), layer(Strategy::Fused));
    let plan = gpu.with_strategy(Strategy::Fused).plan(
        &case.kind.layer(0.0.into(), 1.0.into()),
        &case.tensor(),
        Default::default(),
    );
    let fused = (plan.unwrap().strategy() == Strategy::Fused).then_some(("fused", &fused as _));
    let candidates: [Option<Candidate>; 4] =
        [Some(("copy", &|rig| rig.copy())), Some(("split", &split)), fused, extra];

    let mut group = criterion.benchmark_group(name);
    group
        .throughput(Throughput::Bytes(2 * case.tensor().buffer_size()))
        .sampling_mode(SamplingMode::Flat);
    for (label, make) in candidates.into_iter().flatten() {
        let recorder = LazyCell::new(|| {
            let recorder = make(&rig);
            if label != "copy" {
                rig.verify(&recorder, &Reference::new(case, &data)).unwrap();
            }
            recorder
        });
        group.bench_function(label, |bencher| {
            LazyCell::force(&recorder);
            bencher.iter_custom(|calls| rig.time(&recorder, calls as usize));
        });
    }
}

fn strategies(criterion: &mut Criterion) {
    let gpu = shared::gpu();
    let binding = gpu.device().limits().max_storage_buffer_binding_size;
    for (name, case) in
        shared::workloads::workloads().filter(|(_, case)| case.tensor().buffer_size() <= binding)
    {
        compare(criterion, &gpu, &name, &case, None);
    }
    let arm = Case::new(Kind::Instance, DType::F32, Layout::Nhwc, &[1, 32, 256, 192]);
    let arm = Case { scale: Affine::Scalar(1.0), bias: Affine::Scalar(0.0), mean: -4.0, ..arm };
    let baseline =
        |rig: &Rig| rig.kernel(include_str!("one_thread_per_plane.wgsl"), binding, |_| 1);
    compare(criterion, &gpu, "baseline-f32-nhwc", &arm, Some(("one-thread-per-plane", &baseline)));
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = strategies
}
criterion_main!(benches);
