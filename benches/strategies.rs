//! Split against fused on the workloads that fit one binding, each beside a copy of the same bytes.

mod shared;

use std::cell::LazyCell;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use gpunorm::reference::{
    Affine, Arrangement, Case, Kind, Outcome, Reference, on_buffers, read_buffer,
};
use gpunorm::wgpu::{self, util::DeviceExt};
use gpunorm::{Aliasing, Bound, DType, GpuNorm, Layout, Pass, Plan, Rig, Strategy};
use pollster::block_on;

fn plan(gpu: &GpuNorm, case: &Case) -> Plan {
    gpu.plan(&case.layer_on_buffers(), &case.tensor(), Pass::Forward).unwrap()
}

/// Times a copy and both strategies, each of which is first checked against f64. Whatever the filter
/// leaves out is never made.
fn compare(criterion: &mut Criterion, gpu: &GpuNorm, name: &str, case: &Case) {
    let data = LazyCell::new(|| case.data());
    let rig = LazyCell::new(|| Rig::new(gpu, &plan(gpu, case), Rig::usual_rotation(gpu)).unwrap());
    let checked = |strategy| {
        let (gpu, blank) = (gpu.with_strategy(strategy), Outcome::blank(case, &data));
        let how = Arrangement { parameters_in_buffers: true, ..Arrangement::default() };
        let outcome = block_on(on_buffers(&gpu, case, &case.tensor(), &data, blank, how)).unwrap();
        Reference::new(case, &data).verify(&outcome).unwrap();
        rig.bind(&plan(&gpu, case), &Aliasing::default()).unwrap()
    };
    let fuses = plan(&gpu.with_strategy(Strategy::Fused), case).strategy() == Strategy::Fused;
    let contenders =
        [("copy", None), ("split", Some(Strategy::Split)), ("fused", Some(Strategy::Fused))];

    let mut group = criterion.benchmark_group(name);
    group
        .throughput(Throughput::Bytes(2 * case.tensor().buffer_size()))
        .sampling_mode(SamplingMode::Flat);
    for (label, strategy) in contenders.into_iter().take(if fuses { 3 } else { 2 }) {
        let sets = LazyCell::<Vec<Bound>, _>::new(|| {
            strategy.map_or_else(|| rig.copy().unwrap(), checked)
        });
        group.bench_function(label, |bencher| {
            let sets = sets.iter().cycle();
            bencher.iter_custom(|calls| {
                let each = sets.clone().take(calls as usize);
                block_on(rig.time(|pass| each.for_each(|bound| bound.record_in_pass(pass))))
                    .unwrap()
            });
        });
    }
}

/// The design that the split replaced, on a plane that it walks with a single thread.
fn one_thread_per_plane(criterion: &mut Criterion, gpu: &GpuNorm) {
    let arm = Case::new(Kind::Instance, DType::F32, Layout::Nhwc, &[1, 32, 256, 192]);
    let (scale, bias) = (Affine::Scalar(1.0), Affine::Scalar(0.0));
    let case = Case { scale, bias, mean: -4.0, saves_statistics: false, ..arm };
    compare(criterion, gpu, "baseline-f32-nhwc", &case);

    let (device, data) = (gpu.device(), case.data());
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::include_wgsl!("one_thread_per_plane.wgsl")),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let (contents, usage) = (
        bytemuck::cast_slice(&data.input),
        wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC,
    );
    let [x, y] = [0; 2].map(|_| {
        device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage,
        })
    });
    let entries = &[(0, &x), (1, &y)].map(|(binding, buffer)| wgpu::BindGroupEntry {
        binding,
        resource: buffer.as_entire_binding(),
    });
    let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries,
    });
    let rig = Rig::new(gpu, &plan(gpu, &case), 0).unwrap();
    let time = |calls| {
        let record = |pass: &mut wgpu::ComputePass<'_>| {
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &group, &[]);
            (0..calls).for_each(|_| pass.dispatch_workgroups(1, 1, 1));
        };
        block_on(rig.time(record)).unwrap()
    };
    time(1);
    let output = DType::F32.widen(&block_on(read_buffer(gpu, &y)).unwrap());
    Reference::new(&case, &data).verify(&Outcome { output, ..Outcome::default() }).unwrap();
    criterion.bench_function("baseline-f32-nhwc/one-thread-per-plane", |bencher| {
        bencher.iter_custom(time)
    });
}

fn strategies(criterion: &mut Criterion) {
    let gpu = shared::gpu();
    let binding = gpu.device().limits().max_storage_buffer_binding_size;
    for (name, case) in shared::instance_and_batch_workloads() {
        if case.tensor().buffer_size() <= binding {
            compare(criterion, &gpu, &name, &case);
        }
    }
    one_thread_per_plane(criterion, &gpu);
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = strategies
}
criterion_main!(benches);
