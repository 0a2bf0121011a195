//! Properties of plans on random limits and sizes. Nothing is allocated for the tensors.

use std::collections::HashSet;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Strategy as Draw;
use proptest::test_runner::{Config, RngSeed};

use super::tiling::ITERATION_BUDGET;
use super::*;
use crate::gpu::job::{Job, port};
use crate::gpu::shader::{Kernel, Stage};
use crate::{Buffers, DType, GpuNorm, Gradients, Layout, Param, Strategy};

static LISTED: LazyLock<HashSet<Kernel>> =
    LazyLock::new(|| crate::shader_variants().iter().map(|variant| variant.kernel).collect());

fn any_size(most_bits: u32) -> impl Draw<Value = usize> {
    (0..=most_bits, any::<usize>(), any::<bool>())
        .prop_map(|(bits, low, round)| 1 << bits | if round { 0 } else { low % (1 << bits) })
}

fn any_target() -> impl Draw<Value = Target> {
    let strategy =
        select(vec![Strategy::Auto, Strategy::Split, Strategy::Fused, Strategy::Cooperative]);
    (
        26..33u32,
        select(vec![16, 32, 256]),
        select(vec![4, 8]),
        select(vec![64, 128, 1024]),
        any::<[bool; 2]>(),
        strategy,
    )
        .prop_map(
            |(bits, alignment, buffers, invocations, [subgroups, software], strategy)| {
                let limits = wgpu::Limits {
                    max_storage_buffer_binding_size: (1 << bits) - 4,
                    max_buffer_size: 1 << 40,
                    min_storage_buffer_offset_alignment: alignment,
                    max_storage_buffers_per_shader_stage: buffers,
                    max_compute_invocations_per_workgroup: invocations,
                    ..wgpu::Limits::downlevel_defaults()
                };
                Target { limits, subgroups, software, strategy }
            },
        )
}

/// An upper bound, for word access, on the loop iterations of one invocation.
fn iterations(step: &Step) -> usize {
    let Job { tiling, merge, .. } = step.job;
    let per_unit = step.windows().count() * (UNIT / step.kernel.dtype.size() + 1);
    let (rounds, held, chunks) =
        (tiling.rounds as usize, step.kernel.held as usize, tiling.chunks as usize);
    match step.kernel.stage {
        Stage::Merge => (merge.parts * merge.span / tiling.team) as usize,
        Stage::FusedRows | Stage::FusedColumns => rounds.max(1) * (held * per_unit + 9),
        Stage::Cooperative => {
            chunks * (held * per_unit / step.windows().count() + 14) + tiling.patience as usize
        }
        _ => 4 * rounds * per_unit,
    }
}

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn plans_stay_within_the_limits_and_write_each_element_once(
        (samples, channels, plane) in (any_size(14), any_size(11), any_size(30)).prop_filter("size", |(n, c, s)| n * c * s < 1 << 35 && n * s < 1 << 32),
        kind in 0..5,
        dtype in select(vec![DType::F32, DType::F16]),
        [last, backward, residual] in any::<[bool; 3]>(),
        target in any_target(),
    ) {
        let layers = [Layer::instance(), Layer::batch(0.0, 1.0), Layer::batch_training(), Layer::group(channels >> channels.trailing_zeros().min(1)), Layer::layer(-1)];
        let layer = layers[kind as usize].clone().scale(Param::Buffer(DType::F16)).bias(Param::Buffer(DType::F32));
        let layer = if residual { layer.residual().activation(crate::Activation::Relu) } else { layer };
        let tensor = if last || kind == 4 { TensorDesc::new(dtype, Layout::Nhwc, [samples, plane, channels]) } else { TensorDesc::nchw(dtype, [samples, channels, plane]) };
        let pass = if backward { Pass::Backward(Gradients { residual, ..Gradients::INPUT_SCALE_BIAS }) } else { Pass::Forward };
        prop_assume!(layer.validate(&tensor).is_ok());
        let plan = Plan::new(&layer, &tensor, pass, &target).unwrap();

        let limits = &target.limits;
        prop_assert!(plan.scratch_size() <= limits.max_storage_buffer_binding_size);
        let mut written = Vec::new();
        for step in &plan.steps {
            prop_assert!(LISTED.contains(&step.kernel), "{:?} is not listed", step.kernel);
            prop_assert!(step.kernel.workgroup <= limits.max_compute_invocations_per_workgroup);
            prop_assert!((1..=65535 * 65535).contains(&step.job.tiling.workgroups) && iterations(step) <= ITERATION_BUDGET);
            let bindings = step.plain_variant().bindings.distinct_slots().count() + 1 + usize::from(step.kernel.stage.uses_mailbox());
            prop_assert!(bindings <= target.storage_buffers());
            for (port, window) in step.windows() {
                prop_assert!(window.bytes.len().next_multiple_of(UNIT) as u64 <= limits.max_storage_buffer_binding_size);
                prop_assert!(window.bytes.start % limits.min_storage_buffer_offset_alignment as usize == 0);
                if port == port::RESULT && !matches!(step.kernel.stage, Stage::Publish | Stage::Seams | Stage::CopyGradient) {
                    written.push(window.elements.clone());
                }
            }
        }
        written.sort_by_key(|elements| elements.start);
        let end = written.iter().try_fold(0, |end, elements| (elements.start == end).then_some(elements.end));
        prop_assert_eq!(end, Some(samples * channels * plane));
    }
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let plan = |layer: Layer, shape: [usize; 3]| {
        Plan::new(&layer, &TensorDesc::nchw(DType::F32, shape), Pass::Forward, &Target::default())
    };
    assert!(matches!(plan(Layer::instance(), [1 << 20; 3]), Err(Error::TooLarge(_))));
    assert!(matches!(
        plan(Layer::layer(-1).scale(Param::Buffer(DType::F32)), [1, 1, 1 << 26]),
        Err(Error::TooLarge(_))
    ));
}

#[test]
fn the_job_has_the_same_layout_in_wgsl() {
    let module = naga::front::wgsl::parse_str(&crate::shader_variants()[0].source()).unwrap();
    let (_, job) = module.types.iter().find(|(_, ty)| ty.name.as_deref() == Some("Job")).unwrap();
    assert_eq!(job.inner.size(module.to_ctx()) as usize, size_of::<Job>());
}

#[test]
fn the_cooperative_fallback_gives_the_same_bits() {
    use wgpu::util::DeviceExt;
    let gpu = GpuNorm::new().expect("this test needs an adapter: run scripts/test");
    let target =
        Target { software: false, strategy: Strategy::Cooperative, ..gpu.target().clone() };
    let tensor = TensorDesc::nchw(DType::F32, [1, 4, 50_001]);
    let input: Vec<f32> =
        (0..4 * 50_001).map(|index| 1e3 + (index as f32).sin() + index as f32 / 1e4).collect();
    let mut plan = Plan::new(&Layer::instance(), &tensor, Pass::Forward, &target).unwrap();
    assert_eq!(plan.strategy(), Strategy::Cooperative);

    let run = |plan: &Plan| {
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
        let descriptor = wgpu::util::BufferInitDescriptor {
            label: None,
            contents: bytemuck::cast_slice(&input),
            usage,
        };
        let [x, y] = [0; 2].map(|_| gpu.device().create_buffer_init(&descriptor));
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        gpu.bind(plan, &Buffers::new(&x).output(&y)).unwrap().record(&mut encoder);
        gpu.queue().submit([encoder.finish()]);
        // Any 16 bytes read back as a record.
        bytemuck::pod_collect_to_vec::<_, u32>(&gpu.read_statistics_blocking(&y, 50_001).unwrap())
    };
    let patient = run(&plan);
    plan.steps.iter_mut().for_each(|step| step.job.tiling.patience = 0);
    assert!(patient == run(&plan) && patient.iter().all(|&bits| f32::from_bits(bits).abs() < 4.0));
}
