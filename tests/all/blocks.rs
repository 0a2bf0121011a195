//! The norm steps of real models' blocks: what they cost, and what only they use.

use gpunorm::{Buffers, DType, Error, Layer, Operand, Param, Pass, Plan, Slices, TensorDesc, bf16};

use crate::support::{back_ends, buffer, gpu, large_gpu, read, submit};

const WEIGHT: Param = Param::Buffer(DType::F16);

/// Dispatches, and how many times the tensor's bytes are moved.
fn counts(layer: &Layer, tensor: &TensorDesc) -> (usize, f64) {
    let plan = Plan::new(layer, tensor, Pass::Forward, &large_gpu()).unwrap();
    let bytes = tensor.shape().iter().product::<usize>() * tensor.dtype().size();
    (plan.dispatches(), plan.bytes_moved() as f64 / bytes as f64)
}

#[test]
fn each_block_is_one_dispatch() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let dense = |shape: &[usize]| TensorDesc::dense(dtype, shape);
        for tokens in [1, 8192] {
            let add_rms = Layer::rms(-1).addend().sum().scale(WEIGHT).scale_offset(1.0);
            assert_eq!(counts(&add_rms, &dense(&[tokens, 4096])), (1, 4.0), "{tokens} {dtype}");
        }
        let chunk =
            |index: usize| WEIGHT.shape([4, 1, 1152]).strides(index * 1152, [6 * 1152, 0, 1]);
        let ada_ln = Layer::layer(-1).scale(chunk(1)).scale_offset(1.0).bias(chunk(0));
        let keys = dense(&[2048, 32, 128]).strides(4096, [3 * 4096, 128, 1]);
        let blocks = [
            (ada_ln, dense(&[4, 1024, 1152])),
            (Layer::rms(-1).scale(WEIGHT.shape([32, 128])), keys),
            (Layer::l2(-1), dense(&[8192, 768])),
            (Layer::layer_over([1]).scale(WEIGHT).bias(WEIGHT), dense(&[32, 96, 56, 56])),
        ];
        for (layer, tensor) in blocks {
            assert_eq!(counts(&layer, &tensor), (1, 2.0), "{layer:?} {tensor:?}");
        }
        let group = Layer::group(32).scale(WEIGHT).bias(WEIGHT);
        let timed = group.clone().broadcast_addend(WEIGHT.shape([2, 320]));
        for tensor in [dense(&[2, 320, 64, 64]), TensorDesc::nhwc(dtype, [2, 64, 64, 320])] {
            assert_eq!(counts(&timed, &tensor), counts(&group, &tensor), "{tensor:?}");
        }
    }
}

#[test]
fn a_stream_in_f32_is_updated_in_place_beside_narrow_activations() {
    let layer = Layer::rms(-1).addend().sum().eps(0.0);
    let tensor = TensorDesc::dense(DType::BF16, [2, 2]).addend_dtype(DType::F32);
    let (input, before) =
        ([1.0, 2.0, 3.0, 4.0].map(bf16::from_f32), [1000.5f32, -1003.5, 1.0, 0.0]);
    let expected = ([1.0, -1.0, 1.0, 1.0].map(bf16::from_f32), [1001.5f32, -1001.5, 4.0, 4.0]);
    for norm in back_ends() {
        let (mut x, mut stream) = (input, before);
        let slices = Slices::in_place(&mut x).addend_in_place(&mut stream);
        norm.run_blocking(&layer, &tensor, Pass::Forward, slices).unwrap();
        assert_eq!((x, stream), expected, "{norm}");
    }
    let (gpu, plan) = (gpu(), gpu().plan(&layer, &tensor, Pass::Forward).unwrap());
    let [x, stream] =
        [bytemuck::bytes_of(&input), bytemuck::bytes_of(&before)].map(|bytes| buffer(gpu, bytes));
    submit(gpu, &[gpu.bind(&plan, &Buffers::in_place(&x).addend(&stream).sum(&stream)).unwrap()]);
    assert_eq!(read(gpu, &x)[..8], *bytemuck::bytes_of(&expected.0));
    assert_eq!(read(gpu, &stream)[..16], *bytemuck::bytes_of(&expected.1));
}

#[test]
fn parameters_are_read_where_they_lie() {
    // Each sample's row is a bias, a scale and something else.
    let rows = [10.0, 20.0, 1.0, 2.0, f32::NAN, 30.0, 40.0, 3.0, 4.0, f32::NAN];
    let tensor = TensorDesc::dense(DType::F32, [2, 2, 2]);
    for source in [Param::from(rows), Param::Buffer(DType::F32)] {
        let chunk = |offset| source.clone().shape([2, 1, 2]).strides(offset, [5, 0, 1]);
        let layer = Layer::rms(-1).eps(0.0).bias(chunk(0)).scale(chunk(2)).scale_offset(1.0);
        for norm in back_ends() {
            let mut y = [4f32; 8];
            let mut slices = Slices::in_place(&mut y);
            if matches!(source, Param::Buffer(_)) {
                slices = slices.reads(Operand::Scale, &rows).reads(Operand::Bias, &rows);
            }
            norm.run_blocking(&layer, &tensor, Pass::Forward, slices).unwrap();
            assert_eq!(y, [12.0, 23.0, 12.0, 23.0, 34.0, 45.0, 34.0, 45.0], "{norm}");
        }
    }
}

#[test]
fn strides_may_come_in_any_order() {
    let (shape, channels_last) = ([2, 6, 5, 7], [210, 1, 42, 6]);
    let planar: Vec<f32> =
        (0..420).map(|index| (index as f32).sin() + index as f32 / 99.0).collect();
    let address = |index: usize| index / 210 * 210 + index % 35 * 6 + index / 35 % 6;
    let mut permuted = vec![0.0; 420];
    planar.iter().enumerate().for_each(|(index, &value)| permuted[address(index)] = value);
    let dense = TensorDesc::dense(DType::F32, shape);
    let layers =
        [Layer::instance(), Layer::group(3), Layer::batch_training(), Layer::layer_over([1])];
    for (layer, norm) in layers.iter().flat_map(|layer| back_ends().map(|norm| (layer, norm))) {
        let layer = layer.clone().scale([1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let run =
            |tensor: &TensorDesc, x: &[f32]| norm.normalize_blocking(&layer, tensor, x).unwrap();
        let expected = run(&dense, &planar);
        let both = run(&dense.clone().strides(0, channels_last), &permuted);
        let input_only = run(&dense.clone().input_strides(0, channels_last), &permuted);
        for (index, expected) in expected.iter().enumerate() {
            let worst =
                (both[address(index)] - expected).abs().max((input_only[index] - expected).abs());
            assert!(worst < 1e-5, "{layer:?} on {norm}: {worst} at {index}");
        }
    }
}

#[test]
fn a_flat_list_is_not_taken_for_one_of_each_token() {
    let layer = Layer::rms(-1).scale([1.0, 1.0, 5.0, 5.0]);
    let error = layer.validate(&TensorDesc::dense(DType::F32, [2, 2, 2])).unwrap_err();
    assert_eq!(error, Error::NeedsShape { operand: Operand::Scale, expected: 2, actual: 4 });
    assert!(error.to_string().contains(".shape("));
}

#[test]
fn errors_name_the_cure() {
    let tensor = TensorDesc::dense(DType::F32, [2, 2]);
    let (gpu, layer) = (gpu(), Layer::rms(-1));
    let [x, w] = [0; 2].map(|_| buffer(gpu, &[0; 64]));
    let message = |tensor: &TensorDesc, buffers: Buffers| {
        let bound =
            gpu.plan(&layer, tensor, Pass::Forward).and_then(|plan| gpu.bind(&plan, &buffers));
        bound.unwrap_err().to_string()
    };
    let gaps = tensor.clone().input_strides(0, [4, 1]);
    assert!(message(&gaps, Buffers::in_place(&x)).contains("`TensorDesc::strides` sets both"));
    assert!(message(&tensor, Buffers::in_place(&x).scale(&w)).contains("`Param::Buffer(dtype)`"));
    assert!(message(&tensor, Buffers::in_place(&x).addend(&w)).contains("`.addend()`"));
}
