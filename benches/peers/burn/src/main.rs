//! burn's own layers on wgpu, with fusion and autotuning, and SPIR-V where the adapter allows it.

#[path = "../../protocol.rs"]
mod protocol;

use burn::module::Param;
use burn::nn::{GroupNormConfig, LayerNormConfig, RmsNormConfig};
use burn::tensor::module::{batch_norm, batch_norm_train};
use burn::tensor::{DType, Device, DeviceKind, Tensor, TensorData, activation};
use protocol::{Case, EPS, Layer};

/// Tensors are N,C,positions or N,positions,C; for layer and RMS norm, 1,rows,width.
type Forward = Box<dyn Fn(Tensor<3>) -> Tensor<3>>;

struct Burn {
    device: Device,
    forward: Forward,
    input: Tensor<3>,
    output: Option<Tensor<3>>,
}

fn norm(case: &Case, parameters: [Tensor<1>; 4], device: &Device) -> Forward {
    let [scale, bias, mean, var] = parameters;
    let [channels] = scale.dims();
    let (gamma, beta) = (Param::from_tensor(scale.clone()), Param::from_tensor(bias.clone()));
    match case.layer.as_str() {
        "batch" => Box::new(move |x| {
            batch_norm(x, scale.clone(), bias.clone(), mean.clone(), var.clone(), EPS)
        }),
        "batch-training" => {
            Box::new(move |x| batch_norm_train(x, scale.clone(), bias.clone(), EPS).output)
        }
        "layer" => {
            let mut layer = LayerNormConfig::new(channels).with_epsilon(EPS).init(device);
            (layer.gamma, layer.beta) = (gamma, Some(beta));
            Box::new(move |x| layer.forward(x))
        }
        "rms" => {
            let mut layer = RmsNormConfig::new(channels).with_epsilon(EPS).init(device);
            layer.gamma = gamma;
            Box::new(move |x| layer.forward(x))
        }
        // burn's instance norm is its group norm, with a group for each channel.
        name => {
            let groups = if name == "group" { case.groups } else { channels };
            let mut layer = GroupNormConfig::new(groups, channels).with_epsilon(EPS).init(device);
            (layer.gamma, layer.beta) = (Some(gamma), Some(beta));
            Box::new(move |x| layer.forward(x))
        }
    }
}

impl Layer for Burn {
    fn load(mut case: Case) -> Result<Self, &'static str> {
        let device = Device::wgpu(DeviceKind::DefaultDevice);
        let dtype = if case.half { DType::F16 } else { DType::F32 };
        if !device.supports_dtype(dtype) {
            return Err("the adapter lacks this type");
        }
        device.memory_cleanup();
        let shape = match case.shape[..] {
            [rows, width] => [1, rows, width],
            [n, c, ref plane @ ..] if case.nhwc => [n, plane.iter().product(), c],
            [n, c, ref plane @ ..] => [n, c, plane.iter().product()],
            _ => return Err("the rank is under 2"),
        };
        let data = TensorData::from_bytes_vec(std::mem::take(&mut case.input), shape, dtype);
        let input = Tensor::from_data(data, (&device, dtype));
        let row = case.parameters.len() / 4;
        let parameters = std::array::from_fn(|index| {
            let bytes = case.parameters[index * row..][..row].to_vec();
            let data = TensorData::from_bytes_vec(bytes, [row / dtype.size()], dtype);
            Tensor::from_data(data, (&device, dtype))
        });
        let (norm, nhwc, silu) = (norm(&case, parameters, &device), case.nhwc, case.silu);
        let swap = move |x: Tensor<3>| if nhwc { x.swap_dims(1, 2) } else { x };
        let forward: Forward = Box::new(move |x| {
            let y = norm(swap(x));
            swap(if silu { activation::silu(y) } else { y })
        });
        Ok(Self { device, forward, input, output: None })
    }

    fn describe(&self) -> String {
        format!("burn 0.22 on {}", self.device.identity().unwrap_or_default().name)
    }

    fn run(&mut self, calls: usize) {
        for _ in 0..calls {
            self.output = None;
            self.output = Some((self.forward)(self.input.clone()));
            // burn is lazy: it would otherwise merge calls, or skip those whose output is dropped.
            self.device.flush().expect("the calls should be accepted");
        }
        self.device.sync().expect("the device should finish");
    }

    fn output(&self) -> Vec<u8> {
        self.output.clone().expect("it has run").into_data().as_bytes().to_vec()
    }
}

fn main() {
    protocol::serve::<Burn>();
}
