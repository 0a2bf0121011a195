//! Backward passes, against finite differences and at the extremes.

use gpunorm::{Activation, AutoNorm, DType, Layout};

use crate::support::{LAYOUTS, assert_right, assert_right_everywhere, gpu, outcome, with_binding};
use gpunorm::reference::{Affine, Case, Data, Kind, Reference};

/// The sum of the f64 outputs, each times its gradient.
fn loss(case: &Case, data: &Data) -> f64 {
    let reference = Reference::new(case, data);
    data.grad_output
        .iter()
        .enumerate()
        .map(|(index, &weight)| f64::from(weight) * reference.output(index).0)
        .sum()
}

#[test]
fn gradients_match_finite_differences() {
    let layers = [
        (Kind::Instance, Activation::Gelu, Layout::Nchw),
        (Kind::Batch, Activation::Identity, Layout::Nhwc),
        (Kind::BatchTraining, Activation::Silu, Layout::Nhwc),
        (Kind::Group(2), Activation::LeakyRelu(0.1), Layout::Nchw),
        (Kind::Layer(-2), Activation::GeluTanh, Layout::Nchw),
        (Kind::Rms(-1), Activation::Clamp(-1.0, 1.0), Layout::Nchw),
    ];
    for (kind, activation, layout) in layers {
        let plain = Case::new(kind, DType::F32, layout, &[3, 4, 6]);
        let case = Case {
            activation,
            residual: true,
            bias: Affine::PerSample,
            lengths: !plain.shapes().are_normalized,
            ..plain
        }
        .with_backward();
        let data = case.data();
        for outcome in assert_right_everywhere(&case, &data) {
            type Field = fn(&mut Data) -> &mut Vec<f32>;
            let pairs: [(Field, _); 4] = [
                (|data| &mut data.input, outcome.grad_input),
                (|data| &mut data.residual, outcome.grad_residual),
                (|data| &mut data.scale, outcome.grad_scale),
                (|data| &mut data.bias, outcome.grad_bias),
            ];
            for (field, gradient) in pairs {
                assert_eq!(gradient.len(), field(&mut data.clone()).len());
                for (index, &analytic) in gradient.iter().enumerate() {
                    let [(low, loss_low), (high, loss_high)] = [-1e-4, 1e-4].map(|step| {
                        let mut moved = data.clone();
                        field(&mut moved)[index] += step;
                        (f64::from(field(&mut moved)[index]), loss(&case, &moved))
                    });
                    let numeric = (loss_high - loss_low) / (high - low);
                    assert!(
                        (f64::from(analytic) - numeric).abs() < 1e-4 * (1.0 + numeric.abs()),
                        "{case}: {analytic} against {numeric}"
                    );
                }
            }
        }
    }
}

#[test]
fn zero_variance_has_finite_gradients() {
    let case = Case::new(Kind::Layer(-1), DType::F32, Layout::Nchw, &[3, 16]).with_backward();
    for outcome in assert_right_everywhere(&case, &Data { input: vec![1e4; 48], ..case.data() }) {
        assert!(
            outcome.grad_input.iter().all(|gradient| gradient.is_finite())
                && outcome.grad_scale == [0.0; 16]
        );
    }
}

#[test]
fn parameter_gradients_hold_over_100_000_rows() {
    for kind in [Kind::Layer(-1), Kind::BatchTraining] {
        let case = Case::new(kind, DType::F32, Layout::Nchw, &[100_000, 8]).with_backward();
        assert_right_everywhere(&case, &case.data());
    }
}

#[test]
fn tensors_past_one_binding_have_gradients() {
    let norm = AutoNorm::Gpu(with_binding(gpu(), 1 << 16));
    for layout in LAYOUTS {
        for kind in [Kind::Instance, Kind::BatchTraining] {
            let case = Case { mean: 1e4, ..Case::new(kind, DType::F32, layout, &[2, 3, 20_001]) }
                .with_backward();
            let data = case.data();
            assert_right(&case, &data, &outcome(&case, &data, &norm));
        }
    }
}

#[test]
fn fewer_than_two_values_leave_running_statistics_untouched() {
    let case = Case {
        lengths: true,
        ..Case::new(Kind::BatchTraining, DType::F32, Layout::Nchw, &[2, 3, 5])
    };
    for lengths in [vec![0, 0], vec![0, 1]] {
        let data = Data { lengths, ..case.data() };
        for outcome in assert_right_everywhere(&case, &data) {
            assert_eq!((&outcome.running_mean, &outcome.running_var), (&data.mean, &data.var));
        }
    }
}
