//! What the tests share: devices, buffers and assertions.

use std::sync::LazyLock;

use gpunorm::{AutoNorm, CpuNorm, DType, GpuNorm, Layout, Strategy, Target, Tuning, wgpu};

use gpunorm::reference::{
    Arrangement, Case, Data, Outcome, Placements, Reference, on_buffers, read_buffer,
};

pub const TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const LAYOUTS: [Layout; 2] = [Layout::Nchw, Layout::Nhwc];

/// A context on a device of its own.
pub fn new_gpu() -> GpuNorm {
    let adapter = pollster::block_on(GpuNorm::find_adapter())
        .expect("these tests need an adapter: run scripts/test");
    let limits = GpuNorm::useful_limits(&adapter, wgpu::Limits::downlevel_defaults());
    pollster::block_on(GpuNorm::from_adapter_within(&adapter, wgpu::Features::all(), limits))
        .unwrap()
}

/// The shared context. Even on a software adapter it runs the kernels that hardware gets.
pub fn gpu() -> &'static GpuNorm {
    static GPU: LazyLock<GpuNorm> = LazyLock::new(|| {
        retarget(&new_gpu(), |target| {
            target.tuning = Tuning::DISCRETE;
        })
    });
    &GPU
}

pub fn retarget(gpu: &GpuNorm, change: impl FnOnce(&mut Target)) -> GpuNorm {
    let mut target = gpu.target().clone();
    change(&mut target);
    gpu.with_target(target).unwrap()
}

/// The shared context with bindings of this many bytes, so that small tensors need many pieces.
pub fn with_binding(gpu: &GpuNorm, bytes: u64) -> GpuNorm {
    retarget(gpu, |target| target.limits.max_storage_buffer_binding_size = bytes)
}

/// The GPU split, the GPU fused, and the CPU.
pub fn back_ends() -> [AutoNorm; 3] {
    let forced = |strategy| AutoNorm::Gpu(gpu().with_strategy(strategy));
    [forced(Strategy::Split), forced(Strategy::Fused), AutoNorm::Cpu(CpuNorm::new())]
}

pub fn outcome(case: &Case, data: &Data, norm: &AutoNorm) -> Outcome {
    pollster::block_on(Outcome::of(case, data, norm))
        .unwrap_or_else(|error| panic!("{error}: {case:?}"))
}

/// The same with the tensors placed in larger arrays.
pub fn placed_outcome(
    case: &Case,
    data: &Data,
    placements: &Placements,
    norm: &AutoNorm,
) -> Outcome {
    let (scattered, blank) = placements.scatter(case, data);
    let filled = pollster::block_on(blank.fill(case, &placements.tensor(case), &scattered, norm));
    placements.gather(filled.unwrap_or_else(|error| panic!("{error}: {case:?}"))).unwrap()
}

#[track_caller]
pub fn assert_right_on_buffers(gpu: &GpuNorm, case: &Case, how: Arrangement) {
    assert_right_when_placed(gpu, case, &Placements::new(case, &Default::default()), how);
}

#[track_caller]
pub fn assert_right_when_placed(
    gpu: &GpuNorm,
    case: &Case,
    placements: &Placements,
    how: Arrangement,
) {
    let data = case.data();
    let (scattered, blank) = placements.scatter(case, &data);
    let filled =
        pollster::block_on(on_buffers(gpu, case, &placements.tensor(case), &scattered, blank, how));
    let outcome = placements.gather(filled.unwrap_or_else(|error| panic!("{error}: {case:?}")));
    assert_right(case, &data, &outcome.unwrap());
}

#[track_caller]
pub fn assert_right(case: &Case, data: &Data, outcome: &Outcome) {
    if let Err(fault) = Reference::new(case, data).verify(outcome) {
        panic!("{fault}: {case:?}");
    }
}

/// For a run that gave only the results of these names.
#[track_caller]
pub fn assert_partly_right(case: &Case, data: &Data, outcome: &Outcome, names: &[&str]) {
    if let Err(fault) =
        Reference::new(case, data).verify_only(outcome, |name| names.contains(&name))
    {
        panic!("{fault}: {case:?}");
    }
}

#[track_caller]
pub fn assert_right_everywhere(case: &Case, data: &Data) -> [Outcome; 3] {
    let outcomes = back_ends().map(|norm| outcome(case, data, &norm));
    outcomes.iter().for_each(|outcome| assert_right(case, data, outcome));
    outcomes
}

pub fn buffer(gpu: &GpuNorm, contents: &[u8]) -> wgpu::Buffer {
    use wgpu::BufferUsages as Usages;
    use wgpu::util::DeviceExt;
    let usage = Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST;
    gpu.device().create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: None,
        contents,
        usage,
    })
}

pub fn submit(gpu: &GpuNorm, layers: &[gpunorm::Bound]) {
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    layers.iter().for_each(|layer| layer.record(&mut encoder));
    gpu.queue().submit([encoder.finish()]);
}

pub fn read(gpu: &GpuNorm, buffer: &wgpu::Buffer) -> Vec<u8> {
    pollster::block_on(read_buffer(gpu, buffer)).unwrap()
}

/// A discrete GPU, with bindings that hold every workload.
pub fn large_gpu() -> Target {
    let mut target = Target::default();
    (target.limits.max_buffer_size, target.limits.max_storage_buffer_binding_size) =
        (1 << 31, 1 << 31);
    target
}
