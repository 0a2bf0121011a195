//! burn's modules beside ours, through burn's API and with all overhead counted. Words after `--` filter.

use std::time::Instant;

use burn::cubecl::future::block_on;
use burn::nn;
use burn::tensor::{Device, DeviceKind, Distribution, Tensor};
use gpunorm::Turns;

type Forward = Box<dyn Fn(Tensor<3>) -> Tensor<3>>;

macro_rules! both {
    ($name:ident, $config:expr, $device:expr) => {{
        let (theirs, ours) = ($config.init($device), gpunorm_burn::$name::new(&$config, $device));
        [Box::new(move |x| theirs.forward(x)) as Forward, Box::new(move |x| ours.forward(x))]
    }};
}

fn modules(layer: &str, [_, channels, len]: [usize; 3], device: &Device) -> [Forward; 2] {
    match layer {
        "instance" => both!(InstanceNorm, nn::InstanceNormConfig::new(channels), device),
        "group" => both!(GroupNorm, nn::GroupNormConfig::new(8, channels), device),
        "batch" => both!(BatchNorm, nn::BatchNormConfig::new(channels), device),
        "layer" => both!(LayerNorm, nn::LayerNormConfig::new(len), device),
        _ => both!(RmsNorm, nn::RmsNormConfig::new(len), device),
    }
}

/// The microseconds of burn's module and of ours. On a device with autodiff, a backward pass follows.
fn time(layer: &str, shape: [usize; 3], is_permuted: bool, device: &Device) -> Vec<f64> {
    let [samples, channels, len] = shape;
    let random = || {
        let own = |shape| Tensor::<3>::random(shape, Distribution::Default, device);
        if is_permuted { own([samples, len, channels]).swap_dims(1, 2) } else { own(shape) }
    };
    let (x, weights, modules) = (random(), random(), modules(layer, shape, device));
    let time = async |index: usize, calls: usize| {
        let start = Instant::now();
        for _ in 0..calls {
            let _kept = if device.is_autodiff() {
                let x = x.clone().detach().require_grad();
                let gradients = (modules[index](x.clone()) * weights.clone()).sum().backward();
                device.flush().unwrap();
                x.grad(&gradients)
            } else {
                Some(modules[index](x.clone()))
            };
            // burn would otherwise skip the calls whose results are dropped.
            device.flush().unwrap();
        }
        device.sync().unwrap();
        Ok(start.elapsed())
    };
    // burn meets new kernels in each of the first few calls.
    for index in [0, 1].repeat(4) {
        block_on(time(index, 2)).unwrap();
    }
    block_on(Turns::rounds(5).median_micros(2, time)).unwrap()
}

fn main() {
    let device = Device::wgpu(DeviceKind::DefaultDevice);
    println!("on {}, µs: burn, gpunorm, ratio", device.identity().unwrap_or_default().name);
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for layer in ["instance", "group", "batch", "layer", "rms"] {
        for shape in [[1, 8, 32], [2, 32, 196], [4, 64, 1024], [16, 512, 49], [2, 128, 9216]] {
            for (is_permuted, trains) in
                [(false, false), (false, true), (true, false), (true, true)]
            {
                let order = if is_permuted { "permuted" } else { "dense" };
                let name = format!(
                    "{layer} {shape:?} {order} {}",
                    if trains { "training" } else { "forward" }
                );
                if words.iter().all(|word| name.contains(word)) {
                    let device = if trains { device.clone().autodiff() } else { device.clone() };
                    let micros = time(layer, shape, is_permuted, &device);
                    println!(
                        "{name:<46} {:>9.0} {:>9.0} {:>6.2}",
                        micros[0],
                        micros[1],
                        micros[0] / micros[1]
                    );
                }
            }
        }
    }
}
