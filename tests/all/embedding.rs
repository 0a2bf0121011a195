//! One context, used as an app would.

use gpunorm::{AutoNorm, Buffers, DType, GpuNorm, Layer, Layout, Param, Pass, TensorDesc};

use crate::support::{
    LAYOUTS, TYPES, assert_partly_right, assert_right, buffer, gpu, new_gpu, outcome, read, submit,
};
use gpunorm::reference::{Affine, Case, Data, Kind, Outcome};

fn small(kind: Kind, seed: u64) -> Case {
    Case { seed, ..Case::new(kind, DType::F32, Layout::Nchw, &[2, 4, 64]) }
}

#[track_caller]
fn assert_buffer_right(case: &Case, data: &Data, output: &gpunorm::wgpu::Buffer) {
    assert_partly_right(
        case,
        data,
        &Outcome { output: case.dtype.widen(&read(gpu(), output)), ..Outcome::default() },
        &["output"],
    );
}

#[test]
fn contexts_and_their_futures_cross_threads() {
    fn is_shared<T: Send + Sync>(_: &T) {}
    let (layer, tensor) = (Layer::instance(), TensorDesc::nchw(DType::F32, [1, 1, 2]));
    is_shared(gpu());
    is_shared(&gpu().plan(&layer, &tensor, Pass::Forward));
    let future = gpu().normalize(&layer, &tensor, &[0f32, 2.0]);
    let output = std::thread::scope(|scope| {
        scope.spawn(|| pollster::block_on(future)).join().unwrap().unwrap()
    });
    assert!((output[1] - 1.0).abs() < 1e-5);
}

#[test]
fn eight_threads_share_one_context() {
    let norm = &AutoNorm::Gpu(gpu().clone());
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || {
                for turn in 0..20 {
                    let case = small(
                        [Kind::Instance, Kind::Batch][turn as usize % 2],
                        thread * 100 + turn,
                    );
                    let data = case.data();
                    assert_right(&case, &data, &outcome(&case, &data, norm));
                }
            });
        }
    });
}

#[test]
fn a_hundred_layers_share_one_submission_and_one_scratch() {
    let (gpu, scratch) = (gpu(), buffer(gpu(), &[0xff; 4096]));
    let (mut layers, mut checks) = (Vec::new(), Vec::new());
    for seed in 0..100 {
        let case = Case { eps: seed as f32 / 10.0, ..small(Kind::Instance, seed) };
        let data = case.data();
        let tensor = buffer(gpu, bytemuck::cast_slice(&data.input));
        let buffers = if seed % 2 == 0 {
            Buffers::in_place(&tensor).scratch(&scratch)
        } else {
            Buffers::in_place(&tensor)
        };
        layers.push(
            gpu.bind(
                &gpu.plan(&case.layer(&data), &case.tensor(), Pass::Forward).unwrap(),
                &buffers,
            )
            .unwrap(),
        );
        checks.push((case, data, tensor));
    }
    submit(gpu, &layers);
    checks.iter().for_each(|(case, data, tensor)| assert_buffer_right(case, data, tensor));
}

#[test]
fn an_all_nan_call_leaves_no_trace() {
    for norm in crate::support::back_ends() {
        let case = Case::new(Kind::Instance, DType::F32, Layout::Nhwc, &[2, 3, 1001]);
        let data = case.data();
        assert!(
            outcome(&case, &Data { input: vec![f32::NAN; case.elements()], ..data.clone() }, &norm)
                .output
                .iter()
                .all(|y| y.is_nan())
        );
        assert_right(&case, &data, &outcome(&case, &data, &norm));
    }
}

#[test]
fn one_shape_goes_through_changes_of_layer_layout_type_and_epsilon() {
    let norm = AutoNorm::Gpu(gpu().clone());
    for kind in [Kind::Instance, Kind::Batch, Kind::Layer(-1)] {
        for (layout, dtype) in
            LAYOUTS.into_iter().flat_map(|layout| TYPES.map(|dtype| (layout, dtype)))
        {
            for eps in [1e-5, 3.0] {
                let case = Case { eps, ..Case::new(kind, dtype, layout, &[2, 16, 16]) };
                let data = case.data();
                assert_right(&case, &data, &outcome(&case, &data, &norm));
            }
        }
    }
}

#[test]
fn parameters_in_16_bit_buffers_change_between_frames() {
    let (gpu, case) = (gpu(), Case { scale: Affine::PerSample, ..small(Kind::Instance, 0) });
    let mut data = case.data();
    let [input, output] = [0; 2].map(|_| buffer(gpu, bytemuck::cast_slice(&data.input)));
    let (scale, bias) = (buffer(gpu, &[0; 16]), buffer(gpu, &[0; 8]));
    let layer = Layer::instance()
        .scale(Param::BufferPerSample(DType::F16))
        .bias(Param::Buffer(DType::BF16));
    let plan = gpu.plan(&layer, &case.tensor(), Pass::Forward).unwrap();
    let bound =
        [gpu.bind(&plan, &Buffers::new(&input).output(&output).scale(&scale).bias(&bias)).unwrap()];
    for frame in [1.0, -2.0] {
        data.scale = (0..8).map(|index| frame + index as f32).collect();
        data.bias = (0..4).map(|index| frame * index as f32).collect();
        gpu.queue().write_buffer(&scale, 0, &DType::F16.narrow(&data.scale));
        gpu.queue().write_buffer(&bias, 0, &DType::BF16.narrow(&data.bias));
        submit(gpu, &bound);
        assert_buffer_right(&case, &data, &output);
    }
}

#[test]
fn the_input_may_also_be_the_residual_and_the_output() {
    let (gpu, case) = (gpu(), Case { residual: true, ..small(Kind::Instance, 0) });
    let data = Data { residual: case.data().input, ..case.data() };
    let tensor = buffer(gpu, bytemuck::cast_slice(&data.input));
    let plan = gpu.plan(&case.layer(&data), &case.tensor(), Pass::Forward).unwrap();
    submit(gpu, &[gpu.bind(&plan, &Buffers::in_place(&tensor).residual(&tensor)).unwrap()]);
    assert_buffer_right(&case, &data, &tensor);
}

#[test]
fn new_lengths_compile_nothing_after_warming_up() {
    let gpu: GpuNorm = new_gpu().with_strategy(gpunorm::Strategy::Split);
    let plan = |len| {
        gpu.plan(&Layer::instance(), &TensorDesc::nchw(DType::F32, [1, 2, len]), Pass::Forward)
            .unwrap()
    };
    for len in [20_000, 20_001, 20_002] {
        gpu.warm_up(&plan(len)).unwrap();
    }
    let warm = gpu.compiled_shaders().len();
    let [input, output] = [0; 2].map(|_| buffer(&gpu, &[0; 1 << 20]));
    for len in (10_000..100_000).step_by(997) {
        gpu.bind(&plan(len), &Buffers::new(&input).output(&output)).unwrap();
    }
    assert_eq!(gpu.compiled_shaders().len(), warm);
}
