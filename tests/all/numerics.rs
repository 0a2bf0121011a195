//! Inputs that break naive formulas, on every back end.

use gpunorm::{Activation, AutoNorm, DType, Layout, Strategy, f16};

use crate::support::{
    LAYOUTS, TYPES, assert_right, assert_right_everywhere, back_ends, gpu, outcome, retarget,
};
use gpunorm::reference::{Affine, Case, Data, Kind};

/// Two planes, where `value(position, random)` gives the first and the second stays ordinary.
fn with_first_plane(
    dtype: DType,
    layout: Layout,
    len: usize,
    value: impl Fn(usize, f32) -> f32,
) -> (Case, Data) {
    let case = Case::new(Kind::Instance, dtype, layout, &[1, 8, len]);
    let mut data = case.data();
    let step = if layout == Layout::Nchw { 1 } else { 8 };
    data.input
        .iter_mut()
        .step_by(step)
        .take(len)
        .enumerate()
        .for_each(|(position, x)| *x = value(position, *x));
    (case, data)
}

#[test]
fn hard_planes_meet_the_usual_tolerance() {
    let planes: [fn(usize, f32) -> f32; 6] = [
        |_, random| 3e6 + random,
        |_, random| 250.0 + random / 1000.0,
        |position, random| if position == 0 { 1e5 } else { random },
        |position, random| if position % 1000 == 999 { -1e5 } else { random },
        |position, _| position as f32 * 1e6,
        |position, random| if position < 300 { 1e7 } else { random },
    ];
    for layout in LAYOUTS {
        for len in [9, 127, 1000, 50_001] {
            for plane in planes {
                let (case, data) = with_first_plane(DType::F32, layout, len, plane);
                assert_right_everywhere(&case, &data);
            }
        }
    }
}

/// The pivot comes from a sample of the values, so these make the sample as unlike the rest as can be.
#[test]
fn a_misleading_sample_meets_the_usual_tolerance() {
    let planes: [fn(usize, f32) -> f32; 3] = [
        |position, _| if position % 4 == position / 1024 % 4 { 1000.3 } else { 0.1 },
        |position, _| if position % 4 == 0 { 1000.3 } else { 0.1 },
        |position, _| if position % 32_768 < 8192 { 1000.3 } else { 0.1 },
    ];
    // With so small a grid, every invocation sums four batches around one pivot.
    let streaming = retarget(gpu(), |target| {
        (target.strategy, target.tuning.full_grid) = (Strategy::Split, 64)
    });
    for (layout, len) in [(Layout::Nchw, 8192), (Layout::Nchw, 65_536), (Layout::Nhwc, 4096)] {
        for plane in planes {
            let (case, data) = with_first_plane(DType::F32, layout, len, plane);
            assert_right_everywhere(&case, &data);
            assert_right(&case, &data, &outcome(&case, &data, &AutoNorm::Gpu(streaming.clone())));
        }
    }
}

#[test]
fn a_constant_plane_gives_exactly_the_bias() {
    for layout in LAYOUTS {
        for constant in [0.1, -7e12, 3e38] {
            let (case, data) = with_first_plane(DType::F32, layout, 1000, |_, _| constant);
            for outcome in assert_right_everywhere(&case, &data) {
                assert_eq!((outcome.output[0], outcome.statistics[0].m2), (data.bias[0], 0.0));
            }
        }
    }
}

#[test]
fn a_scale_need_not_fit_f32_once_divided_by_the_spread() {
    for (layout, dtype) in
        LAYOUTS.into_iter().flat_map(|layout| [(layout, DType::F32), (layout, DType::BF16)])
    {
        for (scale, spread) in [(1e37, 2f32.powi(-10)), (1e-28, 2f32.powi(56))] {
            let (case, data) = with_first_plane(dtype, layout, 64, |_, random| random * spread);
            let case = Case { scale: Affine::Scalar(scale), bias: Affine::Scalar(0.0), ..case };
            assert_right_everywhere(&case, &Data { input: data.input, ..case.data() });
        }
    }
}

#[test]
fn nan_and_infinity_spoil_only_their_own_plane() {
    for (layout, dtype) in LAYOUTS.into_iter().cycle().zip(TYPES) {
        for (poison, at) in [(f32::NAN, 0), (f32::INFINITY, 0), (f32::NEG_INFINITY, 1000)] {
            let (case, data) =
                with_first_plane(
                    dtype,
                    layout,
                    1001,
                    |position, random| if position == at { poison } else { random },
                );
            for outcome in
                assert_right_everywhere(&Case { activation: Activation::Relu, ..case }, &data)
            {
                assert_eq!(outcome.output.iter().filter(|y| y.is_nan()).count(), 1001);
            }
        }
    }
}

#[test]
fn a_variance_past_f32_gives_nan_and_not_zero() {
    let (case, data) = with_first_plane(DType::F32, Layout::Nchw, 1000, |_, random| random * 1e25);
    for norm in back_ends() {
        let output = outcome(&case, &data, &norm).output;
        assert!(
            output[..1000].iter().all(|y| y.is_nan())
                && output[1000..].iter().all(|y| y.is_finite())
        );
    }
}

#[test]
fn padding_is_ignored_whatever_it_holds() {
    let case =
        Case { lengths: true, ..Case::new(Kind::Group(2), DType::F32, Layout::Nchw, &[2, 4, 50]) }
            .with_backward();
    let mut data = Data { lengths: vec![13, 0], ..case.data() };
    for index in (0..400).filter(|index| index % 50 >= 13 || *index >= 200) {
        (data.input[index], data.grad_output[index]) = (f32::NAN, f32::INFINITY);
    }
    assert_right_everywhere(&case, &data);
}

/// What a layer that only multiplies by `scale` makes of ones.
fn scaled_ones(dtype: DType, scale: &[f32]) -> [Vec<f32>; 3] {
    let len = scale.len();
    let case = Case {
        eps: 0.0,
        bias: Affine::Scalar(0.0),
        ..Case::new(Kind::Batch, dtype, Layout::Nchw, &[1, len])
    };
    let data = Data {
        input: vec![1.0; len],
        scale: scale.into(),
        mean: vec![0.0; len],
        var: vec![1.0; len],
        ..case.data()
    };
    back_ends().map(|norm| outcome(&case, &data, &norm).output)
}

#[test]
fn f16_overflow_is_infinite_and_spares_its_neighbour() {
    for output in scaled_ones(DType::F16, &[7e4, 1.0, 2.0, -1e30, 65519.0, 65521.0, 3.0, f32::NAN])
    {
        assert_eq!(
            output[..7],
            [f32::INFINITY, 1.0, 2.0, f32::NEG_INFINITY, 65504.0, f32::INFINITY, 3.0]
        );
        assert!(output[7].is_nan());
    }
}

#[test]
fn f16_rounds_to_nearest_even() {
    // Around every tie between two positive f16 values, with the subnormal ones, and their negatives.
    let ties = (0..0x7bffu16)
        .map(|bits| f16::from_bits(bits).to_f32().midpoint(f16::from_bits(bits + 1).to_f32()));
    let values: Vec<f32> =
        ties.flat_map(|tie| [tie.next_down(), tie, -tie, -tie.next_up()]).collect();
    let expected: Vec<f32> = values.iter().map(|&value| f16::from_f32(value).to_f32()).collect();
    for output in scaled_ones(DType::F16, &values) {
        assert!(output == expected);
    }
}

#[test]
fn bf16_rounds_to_nearest_even_and_keeps_nan() {
    let step = 2f32.powi(-7);
    for output in scaled_ones(
        DType::BF16,
        &[
            1.0 + 0.5 * step,
            1.0 + 1.5 * step,
            1.0 + 0.51 * step,
            f32::MAX,
            f32::from_bits(0x7fff_ffff),
        ],
    ) {
        assert_eq!(output[..4], [1.0, 1.0 + 2.0 * step, 1.0 + step, f32::INFINITY]);
        assert!(output[4].is_nan());
    }
}

#[test]
fn smooth_activations_hold_far_from_zero() {
    for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
        let case =
            Case { activation, ..Case::new(Kind::Batch, DType::F32, Layout::Nchw, &[1, 1, 400]) }
                .with_backward();
        let input = (0..400)
            .map(|step| 1.2f32.powi(step / 2 - 40) * if step % 2 == 0 { 1.0 } else { -1.0 })
            .collect();
        assert_right_everywhere(&case, &Data { input, ..case.data() });
    }
}
