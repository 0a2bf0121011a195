//! Bad input gets a typed error, and nothing is written.

use gpunorm::{
    Activation, Buffers, DType, Error, Gradients, Layer, Operand, Param, Pass, Running, Slices,
    TensorDesc, wgpu,
};

use crate::support::{back_ends, buffer, gpu};

fn nchw(shape: &[usize]) -> TensorDesc {
    TensorDesc::nchw(DType::F32, shape)
}

macro_rules! assert_refused {
    ($result:expr, $error:pat) => {
        let error = $result.err();
        assert!(matches!(error, Some($error)), "{error:?}");
    };
}

#[test]
fn descriptions_are_checked_without_a_device() {
    let (instance, tensor) = (Layer::instance, nchw(&[2, 4, 5]));
    assert_refused!(instance().validate(&nchw(&[4])), Error::Rank { rank: 1, .. });
    assert_refused!(instance().validate(&nchw(&[1 << 40, 0, 1 << 40])), Error::TooLarge(_));
    for eps in [-1.0, f32::NAN, f32::INFINITY] {
        assert_refused!(instance().eps(eps).validate(&tensor), Error::Epsilon(_));
    }
    assert_refused!(
        instance().scale([1f32; 3]).validate(&tensor),
        Error::Length { operand: Operand::Scale, expected: 4, actual: 3 }
    );
    assert_refused!(
        Layer::batch([0f32; 8], 1.0).validate(&tensor),
        Error::Length { operand: Operand::Mean, .. }
    );
    for groups in [0, 3, 8] {
        assert_refused!(Layer::group(groups).validate(&tensor), Error::Groups { .. });
    }
    for axis in [3, -4, isize::MIN] {
        assert_refused!(Layer::rms(axis).validate(&tensor), Error::Axis { .. });
    }
    assert_refused!(
        instance().lengths([5, 6]).validate(&tensor),
        Error::LengthPastAxis { sample: 1, .. }
    );
    assert_refused!(
        instance().lengths([5]).validate(&tensor),
        Error::Length { operand: Operand::Lengths, .. }
    );
    assert_refused!(
        Layer::layer(-1).lengths([1, 1]).validate(&tensor),
        Error::Unsupported { operand: Operand::Lengths, .. }
    );
    assert_refused!(
        instance().activation(Activation::Clamp(1.0, 0.0)).validate(&tensor),
        Error::Activation(_)
    );
    assert_refused!(
        instance().running(Running::default()).validate(&tensor),
        Error::Unsupported { .. }
    );
    assert_refused!(
        Layer::batch_training().running(Running::pytorch(1.5)).validate(&tensor),
        Error::Momentum
    );
    assert_refused!(
        Layer::batch(0.0, [1f32, -1e-6, -0.5, 1.0]).validate(&tensor),
        Error::NegativeVariance { channel: 2, .. }
    );
    assert_eq!(Layer::group(4).statistics_len(&nchw(&[2, 0, 5])), Ok(8));
    assert_refused!(Layer::group(usize::MAX).validate(&nchw(&[2, 0, 5])), Error::Groups { .. });
    assert_refused!(Layer::batch_training().validate(&nchw(&[1, 3, 1])), Error::OneValuePerChannel);
    for strides in [&[20, 5][..], &[20, 4, 1], &[0, 5, 1], &[1, 2, 7]] {
        assert_refused!(
            instance().validate(&tensor.clone().input_strides(0, strides)),
            Error::Strides(_)
        );
    }
    assert_refused!(
        instance().validate(&tensor.input_strides(1, [usize::MAX, 5, 1])),
        Error::TooLarge(_)
    );
}

#[test]
fn slices_are_checked_before_anything_is_written() {
    let (layer, tensor, x) = (Layer::instance(), nchw(&[1, 2, 3]), [1f32; 7]);
    for norm in back_ends() {
        let mut y = [9f32; 6];
        let run = |layer: &Layer, pass, slices| norm.run_blocking(layer, &tensor, pass, slices);
        assert_refused!(
            run(&layer, Pass::Forward, Slices::new(&x[..6])),
            Error::Missing(Operand::Output)
        );
        assert_refused!(
            run(&layer, Pass::Backward(Gradients::INPUT_SCALE_BIAS), Slices::new(&x[..6])),
            Error::Unsupported { operand: Operand::GradScale, .. }
        );
        let mut forward = |layer: &Layer, tensor: &TensorDesc, slices: Slices<'_, f32>| {
            norm.run_blocking(layer, tensor, Pass::Forward, slices.output(&mut y))
        };
        assert_refused!(
            forward(&layer, &tensor, Slices::new(&x)),
            Error::Length { operand: Operand::Input, expected: 6, actual: 7 }
        );
        assert_refused!(
            forward(&layer, &tensor, Slices::new(&x[..6]).residual(&x[..6])),
            Error::Unused(Operand::Residual)
        );
        assert_refused!(
            forward(&layer, &TensorDesc::nchw(DType::F16, [1, 2, 3]), Slices::new(&x[..6])),
            Error::ElementType { .. }
        );
        assert_refused!(
            forward(&layer.clone().bias(Param::Buffer(DType::F32)), &tensor, Slices::new(&x[..6])),
            Error::Missing(Operand::Bias)
        );
        assert_refused!(
            forward(&Layer::batch(Param::Buffer(DType::F32), 1.0), &tensor, Slices::new(&x[..6])),
            Error::Unsupported { operand: Operand::Mean, .. }
        );
        assert_eq!(y, [9.0; 6]);
        assert_refused!(
            norm.normalize_blocking(&layer, &nchw(&[1 << 20, 1 << 20, 4]), &x),
            Error::Length { .. }
        );
    }
}

#[test]
fn an_output_given_after_in_place_leaves_the_input_alone() {
    for norm in back_ends() {
        let (mut x, mut y) = ([1f32, 3.0], [0.0; 2]);
        let slices = Slices::in_place(&mut x).output(&mut y);
        norm.run_blocking(&Layer::layer(0), &nchw(&[2]), Pass::Forward, slices).unwrap();
        assert_eq!((x, y.map(f32::round)), ([1.0, 3.0], [-1.0, 1.0]));
    }
}

#[test]
fn buffers_are_checked_at_bind_time() {
    let (gpu, tensor) = (gpu(), nchw(&[1, 2, 128]));
    let plan = gpu.plan(&Layer::instance(), &tensor, Pass::Forward).unwrap();
    let (arena, other) = (buffer(gpu, &[0; 4096]), buffer(gpu, &[0; 1024]));
    let usage = wgpu::BufferUsages::COPY_DST;
    let not_storage = gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 1024,
        usage,
        mapped_at_creation: false,
    });
    let bind = |buffers: Buffers| gpu.bind(&plan, &buffers);
    assert_refused!(bind(Buffers::new(&arena)), Error::Missing(Operand::Output));
    assert_refused!(bind(Buffers::in_place(&arena).scale(&other)), Error::Unused(Operand::Scale));
    assert_refused!(
        bind(Buffers::new(&arena).output(&not_storage)),
        Error::BufferUsage { operand: Operand::Output, .. }
    );
    assert_refused!(
        bind(Buffers::in_place(arena.slice(..1020))),
        Error::BufferTooShort { expected: 1024, .. }
    );
    assert_refused!(bind(Buffers::in_place(arena.slice(4..))), Error::Misaligned { offset: 4, .. });
    assert_refused!(
        bind(Buffers::new(&arena).output(arena.slice(256..))),
        Error::Overlap(Operand::Input, Operand::Output)
    );
    assert_refused!(
        bind(Buffers::in_place(&arena).scratch(&arena)),
        Error::Overlap(_, Operand::Scratch)
    );
    assert_refused!(
        bind(Buffers::in_place(&arena).scratch(other.slice(..4))),
        Error::BufferTooShort { operand: Operand::Scratch, .. }
    );

    let backward =
        gpu.plan(&Layer::batch(0.0, 1.0), &tensor, Pass::Backward(Gradients::INPUT)).unwrap();
    assert_refused!(
        gpu.bind(&backward, &Buffers::new(&arena).grad_output(&other).grad_input(&arena)),
        Error::Overlap(Operand::Input, Operand::GradInput)
    );
}

#[test]
fn untyped_slices_are_checked_too() {
    let (x, mut y) = ([0u32; 3], [0u32; 2]);
    let (x, y) = (bytemuck::cast_slice::<_, u8>(&x), bytemuck::cast_slice_mut::<_, u8>(&mut y));
    for norm in back_ends() {
        let run = |slices: Slices<f32>| {
            norm.run_blocking(&Layer::rms(-1), &nchw(&[2]), Pass::Forward, slices)
        };
        let from = |input| Slices::untyped().bytes(Operand::Input, input);
        assert_refused!(
            run(from(&x[1..9]).bytes_mut(Operand::Output, y)),
            Error::Misaligned { alignment: 4, .. }
        );
        assert_refused!(
            run(from(&x[..9]).bytes_mut(Operand::Output, y)),
            Error::Length { actual: 3, .. }
        );
        assert_refused!(
            run(from(&x[..8]).bytes(Operand::Output, y)),
            Error::Unsupported { operand: Operand::Output, .. }
        );
        assert_refused!(
            run(from(&x[..8]).same_array(Operand::Output, Operand::Input)),
            Error::Overlap(..)
        );
        let endless = Slices::untyped().same_array(Operand::Input, Operand::Output);
        assert_refused!(
            run(endless.same_array(Operand::Output, Operand::Input)),
            Error::Overlap(..)
        );
        assert_eq!(run(from(&x[..8]).bytes_mut(Operand::Output, y)).err(), None);
    }
}
