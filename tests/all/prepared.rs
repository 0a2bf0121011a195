//! Preparing a layer once, and binding it often.

use gpunorm::reference::{Case, Data, Kind, Outcome};
use gpunorm::{
    Aliasing, Buffers, DType, Gradients, Layer, Layout, Operand, Pass, Strategy, TensorDesc,
};

use crate::support::{assert_partly_right, buffer, gpu, new_gpu, read, submit};

#[test]
fn hundreds_of_lengths_share_their_weights_and_one_submission() {
    let gpu = gpu().with_strategy(Strategy::Split);
    let case = |rows| Case {
        seed: rows as u64,
        ..Case::new(Kind::Layer(-1), DType::F32, Layout::Nchw, &[rows, 24])
    };
    let weights = case(1).data();
    let plan = gpu.plan(&case(1).layer(&weights), &case(1).tensor(), Pass::Statistics).unwrap();
    let first = gpu.prepare(plan).unwrap();

    // Each prepared plan is dropped before its work is submitted.
    let bind = |rows| {
        let data = Data { input: case(rows).data().input, ..weights.clone() };
        let tensor = buffer(&gpu, bytemuck::cast_slice(&data.input));
        let prepared = first.replan(&case(rows).tensor(), Pass::Forward).unwrap();
        (prepared.bind(&Buffers::in_place(&tensor)).unwrap(), (case(rows), data, tensor))
    };
    let (layers, checks): (Vec<_>, Vec<_>) = (2..400).map(|index| bind(index / 2)).unzip();
    submit(&gpu, &layers);
    for (case, data, tensor) in checks {
        let output = DType::F32.widen(&read(&gpu, &tensor));
        assert_partly_right(&case, &data, &Outcome { output, ..Outcome::default() }, &["output"]);
    }
}

#[test]
fn one_prepared_plan_serves_every_aliasing() {
    let case = Case::new(Kind::Instance, DType::F32, Layout::Nchw, &[1, 2, 40_000]);
    let (gpu, data) = (gpu().with_strategy(Strategy::Cooperative), case.data());
    let prepared =
        gpu.prepare(gpu.plan(&case.layer(&data), &case.tensor(), Pass::Forward).unwrap()).unwrap();
    let plan = prepared.plan();
    assert_eq!(
        (plan.strategy(), plan.in_place().strategy()),
        (Strategy::Cooperative, Strategy::Split)
    );

    let bytes = case.tensor().buffer_size();
    for (output_buffer, start) in [(1, 0), (0, 0), (0, bytes), (1, bytes), (0, 0)] {
        let buffers = [0; 2].map(|_| buffer(&gpu, &bytemuck::cast_slice(&data.input).repeat(2)));
        let given = Buffers::new(&buffers[0]).output(buffers[output_buffer].slice(start..));
        submit(&gpu, &[prepared.bind(&given).unwrap()]);
        let output = DType::F32
            .widen(&read(&gpu, &buffers[output_buffer])[start as usize..][..bytes as usize]);
        assert_partly_right(&case, &data, &Outcome { output, ..Outcome::default() }, &["output"]);
    }
}

#[test]
fn warming_up_covers_working_in_place() {
    let (gpu, tensor) = (new_gpu(), TensorDesc::nchw(DType::F32, [4, 64]));
    let [x, y, dy, statistics] = [0; 4].map(|_| buffer(&gpu, &[0; 1024]));
    let [forward, backward] = [Pass::Forward, Pass::Backward(Gradients::INPUT)]
        .map(|pass| gpu.plan(&Layer::rms(-1).residual(), &tensor, pass).unwrap());
    gpu.warm_up(&forward).unwrap();
    gpu.warm_up(&backward).unwrap();
    let prepared = gpu.prepare(forward).unwrap();
    prepared.warm_up(&Aliasing::default().same_array(Operand::Residual, Operand::Output)).unwrap();

    let warm = gpu.compiled_shaders().len();
    for output in [&x, &y, &dy] {
        prepared.bind(&Buffers::new(&x).residual(&y).output(output)).unwrap();
    }
    let given = Buffers::new(&x).residual(&y).statistics(&statistics);
    gpu.bind(&backward, &given.grad_output(&dy).grad_input(&dy)).unwrap();
    assert_eq!((warm, gpu.compiled_shaders().len()), (5, 5));
}

#[test]
fn binding_allocates_no_gpu_memory() {
    let gpu = new_gpu().with_strategy(Strategy::Split);
    let (layer, tensor) =
        (Layer::instance().scale([1.0, 2.0]), TensorDesc::nchw(DType::F32, [1, 2, 9000]));
    let prepared = gpu.prepare(gpu.plan(&layer, &tensor, Pass::Forward).unwrap()).unwrap();
    let tensors = [0; 20].map(|_| buffer(&gpu, &[0; 72_000]));
    let buffers = || gpu.device().get_internal_counters().hal.buffers.read();
    let before = buffers();
    let bound = tensors.each_ref().map(|tensor| prepared.bind(&Buffers::in_place(tensor)).unwrap());
    assert!(before >= 20 && buffers() == before, "{bound:?}");
}

#[test]
fn a_lent_scratch_spares_the_context_its_own() {
    let [own, lent] = [false, true].map(|lends| {
        let gpu = new_gpu().with_strategy(Strategy::Split);
        let tensor = TensorDesc::nchw(DType::F32, [1, 2, 9000]);
        let plan = gpu.plan(&Layer::instance(), &tensor, Pass::Forward).unwrap();
        let [x, scratch] = [0; 2].map(|_| buffer(&gpu, &[0; 72_000]));
        let buffers = Buffers::in_place(&x);
        let _bound =
            gpu.bind(&plan, &if lends { buffers.scratch(&scratch) } else { buffers }).unwrap();
        gpu.device().get_internal_counters().hal.buffers.read()
    });
    assert_eq!(own, lent + 1);
}
