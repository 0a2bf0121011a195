//! Long sums, and the ends of f32's range, on every back end.

use gpunorm::{AutoNorm, DType, Layout};

use crate::support::{
    LAYOUTS, assert_right, assert_right_everywhere, back_ends, gpu, outcome, with_binding,
};
use gpunorm::reference::{Affine, Case, Data, Kind, Outcome, Reference};

/// Equal terms are the worst for a serial sum, because every addition rounds the same way.
fn steady(case: &Case) -> Data {
    let data = case.data();
    let spiky = |index| if index % 1000 == 0 { 3.4 } else { 0.1 };
    Data {
        input: (0..case.elements()).map(spiky).collect(),
        grad_output: vec![0.1; case.elements()],
        scale: vec![1.0; data.scale.len()],
        ..data
    }
}

#[test]
fn long_sums_do_not_drift() {
    let cases: [(Kind, Layout, &[usize]); 8] = [
        (Kind::Group(1), Layout::Nhwc, &[1, 65_536, 4]),
        (Kind::Group(1), Layout::Nhwc, &[1, 1024, 4]),
        (Kind::Group(1), Layout::Nchw, &[1, 65_536, 3]),
        (Kind::BatchTraining, Layout::Nchw, &[40_000, 1, 2]),
        (Kind::BatchTraining, Layout::Nhwc, &[1, 2, 200_000]),
        (Kind::Layer(-1), Layout::Nchw, &[1, 262_144]),
        (Kind::Layer(-1), Layout::Nchw, &[20_000, 16]),
        (Kind::Rms(-1), Layout::Nchw, &[60_000, 3]),
    ];
    for (kind, layout, shape) in cases {
        let case = Case::new(kind, DType::F32, layout, shape).with_backward();
        assert_right_everywhere(&case, &steady(&case));
    }
}

#[test]
fn sums_over_hundreds_of_pieces_do_not_drift() {
    let case =
        Case::new(Kind::BatchTraining, DType::F32, Layout::Nhwc, &[1, 4, 200_000]).with_backward();
    let data = steady(&case);
    assert_right(
        &case,
        &data,
        &outcome(&case, &data, &AutoNorm::Gpu(with_binding(gpu(), 1 << 12))),
    );
}

#[test]
fn a_huge_first_value_does_not_overflow_the_squares() {
    for layout in LAYOUTS {
        for len in [4, 100, 768, 9000] {
            let case = Case::new(Kind::Instance, DType::F32, layout, &[1, 4, len]);
            let mut data = Data { input: vec![0.0; 4 * len], ..case.data() };
            data.input[0] = 1.2e19;
            assert_right_everywhere(&case, &data);
        }
    }
}

#[test]
fn squares_that_underflow_give_nan_and_no_plausible_number() {
    for (kind, layout) in [
        (Kind::Instance, Layout::Nhwc),
        (Kind::Rms(-1), Layout::Nchw),
        (Kind::Layer(1), Layout::Nchw),
    ] {
        for (size, eps) in
            [(3e-23, 0.0), (1e-25, 0.0), (3e-20, 2e-38), (1e-24, 2e-38), (1e-15, 0.0)]
        {
            let case = Case {
                eps,
                bias: Affine::Scalar(0.0),
                ..Case::new(kind, DType::F32, layout, &[1, 4, 300])
            };
            let input =
                (0..1200).map(|index| size * [1.0, 2.0, 3.0, 5.0, 4.0][index % 5]).collect();
            let data = Data { input, ..case.data() };
            for norm in back_ends() {
                let output = outcome(&case, &data, &norm).output;
                let is_nan = output.iter().all(|y| y.is_nan());
                let verdict = Reference::new(&case, &data)
                    .verify_only(&Outcome { output, ..Outcome::default() }, |name| {
                        name == "output"
                    });
                assert!(
                    verdict.is_ok() || (is_nan && size < 1e-16),
                    "{size} {eps} {case} on {norm}: {verdict:?}"
                );
            }
        }
    }
}

#[test]
fn the_smallest_epsilon_still_gives_a_constant_plane_its_bias() {
    let case = Case {
        eps: f32::MIN_POSITIVE,
        ..Case::new(Kind::Instance, DType::F32, Layout::Nchw, &[1, 2, 9000])
    };
    assert_right_everywhere(&case, &Data { input: vec![0.3; 18_000], ..case.data() });
}

#[test]
fn smooth_activations_reach_zero() {
    for activation in [gpunorm::Activation::Silu, gpunorm::Activation::GeluTanh] {
        let case = Case {
            activation,
            scale: Affine::Scalar(1.0),
            ..Case::new(Kind::Batch, DType::F32, Layout::Nchw, &[2, 1])
        };
        let data = Data { input: vec![-1e38, -1e30], var: vec![1.0], ..case.data() };
        for outcome in assert_right_everywhere(&case, &data) {
            assert!(outcome.output.iter().all(|y| y.abs() < 1e-6), "{:?}", outcome.output);
        }
    }
}

#[test]
fn the_reference_wants_every_result_whole() {
    let case = Case::new(Kind::BatchTraining, DType::F32, Layout::Nchw, &[4, 3]).with_backward();
    let data = case.data();
    let (reference, [.., mut right]) =
        (Reference::new(&case, &data), assert_right_everywhere(&case, &data));
    assert!(reference.verify(&Outcome::default()).is_err());
    right.grad_bias.pop();
    assert!(reference.verify(&right).is_err());
}
