//! The modules and `Norm` against burn's own operations, on the default wgpu device.

use burn::module::{Module, ModuleMapper, Param};
use burn::nn::{
    self,
    conv::{Conv2d, Conv2dConfig},
};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{DType, Device, DeviceKind, Distribution, Tensor, activation};
use gpunorm::{Activation, Layer, Operand};
use gpunorm_burn::{BatchNorm, Error, GroupNorm, InstanceNorm, LayerNorm, Norm, RmsNorm};

fn device() -> Device {
    let device = Device::wgpu(DeviceKind::DefaultDevice).autodiff();
    assert!(gpunorm_burn::is_supported(&device));
    device
}

/// The same values on every run, from -1 to 1.
fn drawn<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Tensor<D> {
    let value = |index: usize| ((index + 1) as f64 * (1.7 + seed as f64)).powf(1.3).sin() as f32;
    let values: Vec<_> = (0..shape.iter().product()).map(value).collect();
    Tensor::<1>::from_floats(&values[..], device).reshape(shape)
}

#[track_caller]
fn assert_close<const D: usize>(what: &str, found: Tensor<D>, wanted: Tensor<D>, tolerance: f32) {
    assert_eq!(found.dims(), wanted.dims(), "{what}");
    let [found, wanted] =
        [found, wanted].map(|own| own.into_data().iter::<f32>().collect::<Vec<_>>());
    let size = wanted.iter().fold(0.0, |most, value| value.abs().max(most));
    assert!(size > 0.0, "{what} is all zeros");
    for (index, (found, wanted)) in found.iter().zip(&wanted).enumerate() {
        assert!(
            (found - wanted).abs() <= tolerance * size,
            "{what}[{index}] is {found}, not {wanted}"
        );
    }
}

/// Gives weights and running statistics values of their own, in one type.
struct Trained(usize, DType);

impl ModuleMapper for Trained {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0 += 1;
        param.map(|old| {
            let new = drawn(old.dims(), self.0, &old.device()) * 0.5 + 1.0;
            new.cast(self.1).detach().set_require_grad(old.is_require_grad())
        })
    }
}

const SHAPE: [usize; 3] = [3, 24, 1026];

/// Loads a record that burn's module saved, and compares the two in each type and order of axes.
macro_rules! matches_burn {
    ($test:ident, $name:ident, $config:expr, |$module:ident| $weights:expr, $more:expr) => {
        #[test]
        fn $test() {
            let (device, config) = (device(), $config);
            let theirs = config.init(&device).map(&mut Trained(0, DType::F32));
            let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR"))
                .join(concat!(stringify!($test), ".bpk"));
            _ = std::fs::remove_file(&path);
            theirs.clone().save_file(&path).unwrap();
            let ours = $name::new(&config, &device).load_file(&path);
            assert_eq!(ours.to_string(), theirs.to_string());
            let weights_of = |$module: &nn::$name| -> Vec<Param<Tensor<1>>> { $weights };

            for (dtype, tolerance, is_permuted) in
                [(DType::F32, 2e-5, false), (DType::F32, 2e-5, true), (DType::F16, 2e-3, true)]
            {
                let x = match is_permuted {
                    true => drawn([SHAPE[0], SHAPE[2], SHAPE[1]], 0, &device).swap_dims(1, 2),
                    false => drawn(SHAPE, 0, &device),
                };
                let (x, slope) =
                    ((x + 2.0).cast(dtype), drawn(SHAPE, 9, &device).cast(dtype).cast(DType::F32));
                // burn's own rounds at every step in f16, so it gets the same values in f32.
                let (x, wide) =
                    (x.clone().detach().require_grad(), x.cast(DType::F32).detach().require_grad());
                let (found, wanted) = (ours.forward(x.clone()), theirs.forward(wide.clone()));
                assert_eq!(found.dtype(), dtype);
                assert_close("output", found.clone(), wanted.clone(), tolerance);
                let [found, wanted] =
                    [found, wanted].map(|y| (y.cast(DType::F32) * slope.clone()).sum().backward());
                assert_close(
                    "gradient",
                    x.grad(&found).unwrap(),
                    wide.grad(&wanted).unwrap(),
                    tolerance,
                );
                for (own, other) in weights_of(&ours).iter().zip(weights_of(&theirs)) {
                    assert_close(
                        "weight's gradient",
                        own.grad(&found).unwrap(),
                        other.grad(&wanted).unwrap(),
                        1e-4,
                    );
                }
                assert_close(
                    "inference",
                    ours.valid().forward(x.inner()),
                    theirs.valid().forward(wide.inner()),
                    tolerance,
                );
                $more(&ours, &theirs);
            }
        }
    };
}

matches_burn!(
    instance_norm_matches_burns,
    InstanceNorm,
    nn::InstanceNormConfig::new(SHAPE[1]),
    |own| own.gamma.iter().chain(&own.beta).cloned().collect(),
    |_, _| ()
);
matches_burn!(
    group_norm_matches_burns,
    GroupNorm,
    nn::GroupNormConfig::new(4, SHAPE[1]).with_epsilon(0.1),
    |own| own.gamma.iter().chain(&own.beta).cloned().collect(),
    |_, _| ()
);
matches_burn!(
    layer_norm_matches_burns,
    LayerNorm,
    nn::LayerNormConfig::new(SHAPE[2]).with_epsilon(0.1),
    |own| own.beta.iter().chain([&own.gamma]).cloned().collect(),
    |_, _| ()
);
matches_burn!(
    rms_norm_matches_burns,
    RmsNorm,
    nn::RmsNormConfig::new(SHAPE[2]),
    |own| vec![own.gamma.clone()],
    |_, _| ()
);
matches_burn!(
    batch_norm_matches_burns,
    BatchNorm,
    nn::BatchNormConfig::new(SHAPE[1]).with_momentum(0.3),
    |own| vec![own.gamma.clone(), own.beta.clone()],
    |ours: &BatchNorm, theirs: &nn::BatchNorm| {
        assert_close(
            "running mean",
            ours.running_mean.value_sync(),
            theirs.running_mean.value_sync(),
            2e-5,
        );
        assert_close(
            "running variance",
            ours.running_var.value_sync(),
            theirs.running_var.value_sync(),
            2e-5,
        );
    }
);

#[test]
fn a_module_runs_our_kernels_with_weights_in_f16() {
    let device = device();
    let module = InstanceNorm::new(&nn::InstanceNormConfig::new(SHAPE[1]), &device)
        .map(&mut Trained(0, DType::F16));
    let [gamma, beta] = [&module.gamma, &module.beta].map(|own| own.as_ref().unwrap().val());
    let x = drawn(SHAPE, 0, &device).cast(DType::F16);
    let (y, direct) = (
        module.forward(x.clone()),
        Norm::new(Layer::instance()).scale(gamma.clone()).bias(beta).forward(x).unwrap(),
    );
    assert_close("output", y.clone(), direct, 0.0);
    assert_eq!(gamma.grad(&y.mean().backward()).unwrap().dtype(), DType::F16);
}

/// Compares two functions of these tensors, and all their gradients.
fn assert_same<const N: usize>(
    tensors: [Tensor<3>; N],
    functions: [&dyn Fn([Tensor<3>; N]) -> Tensor<3>; 2],
) {
    let tensors = tensors.map(|own| own.detach().require_grad());
    let [found, wanted] = functions.map(|function| function(tensors.clone()));
    assert_close("output", found.clone(), wanted.clone(), 2e-5);
    let slope = drawn(found.dims(), 9, &found.device());
    let [found, wanted] = [found, wanted].map(|y| (y * slope.clone()).sum().backward());
    for (index, own) in tensors.iter().enumerate() {
        assert_close(
            &format!("gradient {index}"),
            own.grad(&found).unwrap(),
            own.grad(&wanted).unwrap(),
            1e-4,
        );
    }
}

#[test]
fn fused_options_match_separate_operations() {
    let (device, mut seed) = (device().gradient_checkpointing(), 0);
    let mut draw = |shape| {
        seed += 1;
        drawn(shape, seed, &device)
    };
    let plain = nn::GroupNormConfig::new(2, 6).with_affine(false).init(&device);
    let unet = |[x, time, scale, bias, residual]: [Tensor<3>; 5]| {
        let norm = Norm::new(Layer::group(2)).broadcast_addend(time).scale(scale).bias(bias);
        norm.residual(residual).activation(Activation::Silu).forward(x * 2.0).unwrap()
    };
    assert_same(
        [[2, 6, 35], [2, 6, 1], [2, 6, 1], [1, 6, 1], [2, 6, 35]].map(&mut draw),
        [&unet, &|[x, time, scale, bias, residual]| {
            activation::silu(plain.forward(x * 2.0 + time) * scale + bias + residual)
        }],
    );
    let decoder = |[x, stream, weight]: [Tensor<3>; 3]| {
        let (y, sum) = Norm::new(Layer::rms(-1).scale_offset(1.0))
            .scale(weight)
            .add_and_forward(x, stream)
            .unwrap();
        y * sum
    };
    let separate = |[x, stream, weight]: [Tensor<3>; 3]| {
        let sum = x + stream;
        sum.clone() / (sum.clone().square().mean_dim(2) + 1e-5).sqrt() * (weight + 1.0) * sum
    };
    assert_same([[2, 5, 48], [2, 5, 48], [1, 1, 48]].map(&mut draw), [&decoder, &separate]);
}

#[test]
fn slices_and_expanded_tensors_and_weights_on_the_host_work() {
    let device = device();
    let ours = |x| Norm::new(Layer::instance().scale([2.0; 4])).forward(x).unwrap();
    let plain = nn::InstanceNormConfig::new(4).with_affine(false).init(&device);
    let views: [fn(Tensor<3>) -> Tensor<3>; 3] = [
        |x| x.narrow(2, 64, 33),
        |x| x.narrow(0, 1, 1).expand([3, 4, 128]),
        |x| x.narrow(2, 0, 4).permute([0, 2, 1]),
    ];
    for view in views {
        assert_same(
            [drawn([2, 4, 128], 0, &device)],
            [&|[x]| ours(view(x)), &|[x]| plain.forward(view(x)) * 2.0],
        );
    }
}

#[test]
fn what_cannot_run_is_a_typed_error() {
    let device = device();
    let (x, norm) = (drawn([2, 6, 5], 0, &device), || Norm::new(Layer::instance()));
    let refusal = |norm: Norm| norm.forward(x.clone()).unwrap_err();
    assert!(matches!(
        refusal(norm().residual(drawn([2, 6, 4], 0, &device))),
        Error::Shape(Operand::Residual, ..)
    ));
    assert!(matches!(
        refusal(norm().scale(drawn([5], 0, &device))),
        Error::Layer(gpunorm::Error::Length { expected: 6, .. })
    ));
    assert!(matches!(
        refusal(Norm::new(Layer::instance().residual())),
        Error::Layer(gpunorm::Error::Missing(Operand::Residual))
    ));
    assert!(matches!(refusal(Norm::new(Layer::group(4))), Error::Layer(_)));
    let accumulates =
        Norm::new(Layer::instance().accumulate_gradients()).scale(drawn([6], 0, &device));
    assert!(matches!(refusal(accumulates), Error::Options(_)));
    let with_sums = [
        Norm::new(Layer::instance().addend().sum()),
        Norm::new(Layer::instance().lengths([3u32, 5])),
        norm().broadcast_addend(drawn([2, 6, 1], 0, &device)),
    ];
    for norm in with_sums {
        assert!(matches!(norm.add_and_forward(x.clone(), x.clone()), Err(Error::Options(_))));
    }
}

#[test]
fn given_statistics_pass_gradients_on() {
    let ours = |[x]: [Tensor<3>; 1]| {
        Norm::new(Layer::batch([1.0; 4], [4.0; 4]).eps(0.0)).forward(x).unwrap()
    };
    assert_same([drawn([2, 4, 7], 0, &device())], [&ours, &|[x]| (x - 1.0) / 2.0]);
}

#[test]
fn an_empty_batch_stays_empty() {
    let device = device();
    let y = LayerNorm::new(&nn::LayerNormConfig::new(7), &device)
        .forward(Tensor::<2>::zeros([0, 7], &device));
    assert_eq!(y.into_data().iter::<f32>().count(), 0);
}

#[derive(Module, Debug)]
struct Network {
    first: Conv2d,
    group: GroupNorm,
    last: Conv2d,
    batch: BatchNorm,
}

#[test]
fn a_small_network_trains() {
    let device = device();
    device.seed(1);
    let mut network = Network {
        first: Conv2dConfig::new([2, 8], [1, 1]).init(&device),
        group: GroupNorm::new(&nn::GroupNormConfig::new(2, 8), &device),
        last: Conv2dConfig::new([8, 2], [1, 1]).init(&device),
        batch: BatchNorm::new(&nn::BatchNormConfig::new(2), &device),
    };
    let x = Tensor::<4>::random([4, 2, 64, 64], Distribution::Normal(0.0, 1.0), &device);
    let (wanted, mut optimizer, mut losses) =
        (x.clone().abs(), SgdConfig::new().init(), Vec::new());
    for _ in 0..20 {
        let hidden = activation::relu(network.group.forward(network.first.forward(x.clone())));
        let loss =
            (network.batch.forward(network.last.forward(hidden)) - wanted.clone()).square().mean();
        losses.push(loss.clone().into_scalar::<f32>());
        let gradients = GradientsParams::from_grads(loss.backward(), &network);
        network = optimizer.step(0.2, network, gradients);
    }
    assert!(losses[19] < 0.2 * losses[0], "{losses:?}");
}
