//! Properties of plans on random limits and sizes. Nothing is allocated for the tensors.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Strategy as Draw;
use proptest::test_runner::{Config, RngSeed};

use super::addressing::Frame;
use super::kernel::{Flag, Role, Stage};
use super::*;
use crate::view::Axis;
use crate::{Buffers, DType, GpuNorm, Gradients, Layout, Param, Strategy};

/// Lavapipe and llvmpipe silently stop an invocation after 65535 loop iterations. The cap cannot be
/// queried, so every plan stays under it.
const ITERATION_BUDGET: usize = 48_000;

fn any_size(most_bits: u32) -> impl Draw<Value = usize> {
    (0..=most_bits, any::<usize>(), any::<bool>())
        .prop_map(|(bits, low, round)| 1 << bits | if round { 0 } else { low % (1 << bits) })
}

/// A preset, or one with fields at the ends of their ranges.
fn any_tuning() -> impl Draw<Value = Tuning> {
    let field = select(vec![None, None, None, None, Some(0), Some(usize::MAX)]);
    let fields = prop_oneof![Just(Vec::new()), prop::collection::vec(field, 64)];
    (select(&Tuning::PRESETS[..]), fields).prop_map(|((_, mut tuning), values)| {
        tuning
            .fields()
            .zip(values)
            .for_each(|((_, field), value)| *field = value.unwrap_or(*field));
        tuning
    })
}

fn any_target() -> impl Draw<Value = Target> {
    let strategy =
        select(vec![Strategy::Auto, Strategy::Split, Strategy::Fused, Strategy::Cooperative]);
    (
        26..33u32,
        select(vec![16, 32, 256]),
        select(vec![4, 8]),
        select(vec![64, 128, 1024]),
        (select(vec![1, 4, 32]), any_tuning()),
        strategy,
    )
        .prop_map(
            |(bits, alignment, buffers, invocations, (subgroup_size, tuning), strategy)| {
                let limits = wgpu::Limits {
                    max_storage_buffer_binding_size: (1 << bits) - 4,
                    max_buffer_size: 1 << 40,
                    min_storage_buffer_offset_alignment: alignment,
                    max_storage_buffers_per_shader_stage: buffers,
                    max_compute_invocations_per_workgroup: invocations,
                    ..wgpu::Limits::downlevel_defaults()
                };
                Target { limits, subgroup_size, cooperates: true, tuning, strategy }
            },
        )
}

/// An upper bound on the loop iterations of one invocation.
fn iterations(dispatch: &Step) -> usize {
    let [group, _, chunks, rounds, _, _, _, patience] =
        std::array::from_fn(|index| dispatch.uniform[11 + index] as usize);
    // Each round may store its slots one by one, and trade three sums through memory.
    let round = dispatch.kernel.shape.slots + 32;
    match dispatch.kernel.stage {
        Stage::Cooperative => 2 * patience + chunks * round,
        _ => rounds.max(1) * round + group,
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
        for dispatch in &plan.steps {
            let kernel = &dispatch.kernel;
            prop_assert!(kernel.shape.workgroup <= limits.max_compute_invocations_per_workgroup as usize);
            prop_assert!(dispatch.grid.iter().all(|side| (1..=65535).contains(side)) && iterations(dispatch) <= ITERATION_BUDGET);
            prop_assert!(plan.dispatch(dispatch, &Aliasing::default()).bindings.len() <= target.storage_buffers());
            prop_assert!(size_of_val(&dispatch.uniform[..]) <= uniform::MOST_BYTES);
            for (access, array) in dispatch.operands() {
                let Array::Operand(window) = array else { continue };
                prop_assert!(window.bytes.len().next_multiple_of(VECTOR_BYTES) as u64 <= limits.max_storage_buffer_binding_size);
                prop_assert!(window.bytes.start % limits.min_storage_buffer_offset_alignment as usize == 0);
                if matches!(access.role, Role::Output | Role::GradInput) && !kernel.flags.has(Flag::EdgesOnly) {
                    written.push(window.elements.clone());
                }
            }
        }
        written.sort_by_key(|elements| elements.start);
        let end = written.iter().try_fold(0, |end, elements| (elements.start == end).then_some(elements.end));
        prop_assert_eq!(end, Some(samples * channels * plane));
    }

    #[test]
    fn terms_give_the_address_of_every_element(
        axes in prop::collection::vec((1..5usize, select(vec![0, 0, 1, 2, 3, 12, 100])), 5),
        (inner, outer) in (0..=5usize, 0..=5usize),
        part in (any::<usize>(), any::<usize>()),
    ) {
        let axes: Vec<_> = axes.into_iter().map(|(size, stride)| Axis { size, stride }).collect();
        let size = |axes: &[Axis]| axes.iter().map(|axis| axis.size).product::<usize>();
        let (inner, outer) = (inner.min(outer), inner.max(outer));
        let (length, rows, all) = (size(&axes[..inner]), size(&axes[inner..outer]), size(&axes[outer..]));
        let skipped = part.0 % all;
        let frame = Frame { first: skipped * rows * length, samples: 1 + part.1 % (all - skipped), rows, length };
        let addressing = frame.addressing(axes.iter().copied());
        for element in 0..frame.samples * rows * length {
            let site = [0, element / length / rows, element / length % rows, element % length];
            let by_terms = addressing.terms.iter().map(|term| {
                let steps = (site[term.coordinate as usize] + term.start) / term.divisor + term.first;
                steps.checked_rem(term.size).unwrap_or(steps) * term.stride
            });
            let by_axes = (0..5).map(|index| (frame.first + element) / size(&axes[..index]) % axes[index].size * axes[index].stride);
            prop_assert_eq!(addressing.base + by_terms.sum::<usize>(), by_axes.sum::<usize>());
        }
    }
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let plan = |layer: Layer, shape: [usize; 3]| {
        Plan::new(&layer, &TensorDesc::nchw(DType::F32, shape), Pass::Forward, &Target::default())
    };
    assert!(matches!(plan(Layer::instance(), [1 << 20; 3]), Err(Error::TooLarge(_))));
    // A parameter past one binding is bound in parts, as the tensor is.
    assert!(plan(Layer::layer(-1).scale(Param::Buffer(DType::F32)), [1, 1, 1 << 26]).is_ok());
}

#[test]
fn every_field_of_the_uniform_block_is_where_the_shader_reads_it() {
    let numbers =
        uniform::Numbers { eps: 0.5, activation: [2.0, 3.0], momentum: 4.0, scale_offset: 5.0 };
    let sizes = uniform::Sizes {
        workgroups: 70_000,
        lead: 3,
        group: 4,
        teams: 5,
        chunks: 6,
        rounds: 7,
        interleave: 8,
        tile: 9,
        columns: 10,
        patience: 11,
    };
    let term =
        addressing::Term { coordinate: 0, start: 21, divisor: 22, first: 23, size: 24, stride: 25 };
    let words = uniform::encode(
        numbers,
        [1, 2],
        sizes,
        &std::array::from_fn(|role| 100 + role as u32),
        &[term],
    );
    let floats = [
        ("eps", 0.5),
        ("activation_low", 2.0),
        ("activation_high", 3.0),
        ("momentum", 4.0),
        ("scale_offset", 5.0),
        ("one", 1.0),
        ("zero", 0.0),
    ];
    let counts = "rows length lead group teams chunks rounds interleave tile columns patience"
        .split(' ')
        .zip(1..);
    let others = [("workgroups", 70_000), ("grid_width", 23_334), ("bases", 100), ("terms", 21)];
    let job: HashMap<_, _> = floats
        .map(|(name, value)| (name, f32::to_bits(value)))
        .into_iter()
        .chain(counts)
        .chain(others)
        .collect();
    let term: HashMap<_, _> = "start divisor first size stride".split(' ').zip(21..).collect();

    let plan = Plan::new(
        &Layer::rms(-1),
        &TensorDesc::nchw(DType::F32, [8]),
        Pass::Forward,
        &Target::default(),
    );
    let module = naga::front::wgsl::parse_str(
        &plan.unwrap().program(&Aliasing::default())[0].shader.wgsl(wgpu::Backend::Vulkan),
    )
    .unwrap();
    for (name, words, expected) in
        [("job_Job", &words[..], job), ("job_Term", &words[words.len() - 8..], term)]
    {
        let (_, declared) =
            module.types.iter().find(|(_, ty)| ty.name.as_deref() == Some(name)).unwrap();
        let naga::TypeInner::Struct { members, span } = &declared.inner else {
            panic!("{name} is a struct")
        };
        let found = members
            .iter()
            .map(|member| (member.name.as_deref().unwrap(), words[member.offset as usize / 4]));
        assert_eq!((found.collect(), *span as usize), (expected, size_of_val(words)));
    }
}

#[test]
fn direct3d_is_offered_no_kernel_that_fxc_rejects() {
    let (device, _queue) = wgpu::Device::noop(&Default::default());
    let runs = |backend| {
        let info = wgpu::AdapterInfo {
            backend,
            device_type: wgpu::DeviceType::DiscreteGpu,
            subgroup_min_size: 32,
            ..device.adapter_info()
        };
        let target = Target {
            strategy: Strategy::Cooperative,
            ..Target::of(&info, wgpu::Features::SUBGROUP, device.limits())
        };
        let plan = Plan::new(
            &Layer::instance(),
            &TensorDesc::nchw(DType::F32, [1, 4, 1 << 20]),
            Pass::Forward,
            &target,
        )
        .unwrap();
        (plan.strategy(), plan.steps.iter().any(|dispatch| dispatch.kernel.shuffles > 0))
    };
    assert_eq!(runs(wgpu::Backend::Vulkan), (Strategy::Cooperative, true));
    assert_eq!(runs(wgpu::Backend::Dx12), (Strategy::Split, false));
}

#[test]
fn the_cooperative_fallback_gives_the_same_bits() {
    use wgpu::util::DeviceExt;
    let gpu = GpuNorm::new().expect("this test needs an adapter: run scripts/test");
    let tensor = TensorDesc::nchw(DType::F32, [1, 4, 50_001]);
    let input: Vec<f32> =
        (0..4 * 50_001).map(|index| 1e3 + (index as f32).sin() + index as f32 / 1e4).collect();

    let run = |patience| {
        let tuning = Tuning { patience, ..Tuning::DISCRETE };
        let target = Target { tuning, strategy: Strategy::Cooperative, ..gpu.target().clone() };
        let plan = &Plan::new(&Layer::instance(), &tensor, Pass::Forward, &target).unwrap();
        assert_eq!(plan.strategy(), Strategy::Cooperative);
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
    let patient = run(Tuning::DISCRETE.patience);
    assert!(patient == run(0) && patient.iter().all(|&bits| f32::from_bits(bits).abs() < 4.0));
}

/// Lavapipe's own packing rounds to nearest even, which would hide a lack of rounding.
#[test]
fn f16_results_round_to_nearest_even_where_packing_truncates() {
    use crate::f16;
    const TRUNCATING: &str = "
        fn truncated(x: f32) -> f32 {
            let nearest = pack2x16float(vec2(x, 0.0));
            return unpack2x16float(nearest - u32(abs(unpack2x16float(nearest).x) > abs(x))).x;
        }
        fn truncating_pack(x: vec2f) -> u32 { return pack2x16float(vec2(truncated(x.x), truncated(x.y))); }";
    // Around every tie between two f16 values, with the subnormal ones and the one with infinity.
    let ties = (0..0x7bffu16)
        .map(|bits| f16::from_bits(bits).to_f32().midpoint(f16::from_bits(bits + 1).to_f32()));
    let values: Vec<f32> = ties
        .chain([65520.0])
        .flat_map(|tie| [tie.next_down(), tie, -tie, -tie.next_up()])
        .collect();

    let gpu = GpuNorm::new().expect("this test needs an adapter: run scripts/test");
    let (layer, tensor) = (
        Layer::batch(0.0, 1.0).eps(0.0).scale(&values),
        TensorDesc::nchw(DType::F16, [1, values.len()]),
    );
    let plan = gpu.plan(&layer, &tensor, Pass::Forward).unwrap();
    let dispatch = &plan.program(&Aliasing::default())[0];
    let source = dispatch.shader.wgsl(gpu.device().adapter_info().backend).replace(
        "(pack2x16float(x.xy), pack2x16float(",
        "(truncating_pack(x.xy), truncating_pack(",
    );
    assert!(source.contains("truncating_pack") && !source.contains("(pack2x16float"));
    gpu.compile(dispatch, &(source + TRUNCATING)).unwrap();

    let output = gpu.normalize_blocking(&layer, &tensor, &vec![f16::ONE; values.len()]).unwrap();
    assert_eq!(gpu.compiled_shaders().len(), 1);
    let wrong =
        output.iter().zip(&values).find(|&(&output, &value)| output != f16::from_f32(value));
    assert_eq!(wrong, None);
}

#[test]
fn the_manual_has_the_longest_fused_set_of_each_class() {
    let longest = |tuning| {
        let target = Target { tuning, ..Target::default() };
        let plan = |len| {
            Plan::new(
                &Layer::instance(),
                &TensorDesc::nchw(DType::F32, [1, 512, len]),
                Pass::Forward,
                &target,
            )
        };
        (1..=128)
            .map(|steps| steps * 512)
            .rfind(|&len| plan(len).unwrap().strategy() == Strategy::Fused)
    };
    let classes = [Tuning::DISCRETE, Tuning::INTEGRATED, Tuning::MOBILE, Tuning::SOFTWARE];
    assert_eq!(classes.map(longest), [32_768, 12_288, 6144, 1024].map(Some));
}

#[test]
fn the_catalogue_has_every_flag() {
    let shaders = crate::reference::shader_catalogue();
    let is_listed = |flag: &&Flag| shaders.iter().any(|shader| shader.kernel.flags.has(**flag));
    // This one depends on the back end, not on the plan.
    assert_eq!(
        Vec::from_iter(Flag::ALL.iter().filter(|flag| !is_listed(flag))),
        [&Flag::RegroupsSums]
    );
}
