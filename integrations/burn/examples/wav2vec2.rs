//! Runs wav2vec 2.0's convolutional feature encoder with burn's group norm, and then with gpunorm's.
//!
//! ```sh
//! curl -LO https://huggingface.co/facebook/wav2vec2-base-960h/resolve/main/model.safetensors
//! cargo run --release --example wav2vec2 -- model.safetensors [SECONDS]
//! ```

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::module::Module;
use burn::nn::GroupNormConfig;
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::store::{ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use burn::tensor::{Device, DeviceKind, Tensor, activation::gelu};

const CHANNELS: usize = 512;
const SAMPLE_RATE: f32 = 16_000.0;
/// The kernel and the stride of each convolution.
const CONVOLUTIONS: [[usize; 2]; 7] = [[10, 5], [3, 2], [3, 2], [3, 2], [3, 2], [2, 2], [2, 2]];

#[derive(Module, Debug)]
struct Encoder<N: Module> {
    convolutions: Vec<Conv1d>,
    norm: N,
}

impl<N: Module + burn::module::ModuleDisplay> Encoder<N> {
    fn load(path: &str, norm: N, device: &Device) -> Result<Self> {
        let convolution = |(index, [kernel, stride]): (usize, [usize; 2])| {
            let inputs = if index == 0 { 1 } else { CHANNELS };
            Conv1dConfig::new(inputs, CHANNELS, kernel)
                .with_stride(stride)
                .with_bias(false)
                .init(device)
        };
        let mut encoder = Self {
            convolutions: CONVOLUTIONS.into_iter().enumerate().map(convolution).collect(),
            norm,
        };
        let mut store = SafetensorsStore::from_file(path)
            .with_from_adapter(PyTorchToBurnAdapter)
            .with_key_remapping(
                r"^wav2vec2\.feature_extractor\.conv_layers\.(\d)\.conv",
                "convolutions.$1",
            )
            .with_key_remapping(
                r"^wav2vec2\.feature_extractor\.conv_layers\.0\.layer_norm",
                "norm",
            );
        encoder.load_from(&mut store).context(path.to_owned())?;
        Ok(encoder)
    }

    fn forward(&self, audio: Tensor<3>, norm: impl Fn(&N, Tensor<3>) -> Tensor<3>) -> Tensor<3> {
        let first = gelu(norm(&self.norm, self.convolutions[0].forward(audio)));
        self.convolutions[1..].iter().fold(first, |x, convolution| gelu(convolution.forward(x)))
    }
}

/// The median milliseconds of each, in turns, after a call that compiles and tunes.
fn time<const N: usize>(
    device: &Device,
    rounds: usize,
    calls: [&dyn Fn() -> Tensor<3>; N],
) -> Result<[f64; N]> {
    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..=rounds {
        for (call, times) in calls.iter().zip(&mut times) {
            let start = Instant::now();
            let _kept = call();
            device.sync()?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    Ok(times.map(|mut times| *times[1..].select_nth_unstable_by(rounds / 2, f64::total_cmp).1))
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context("give the model's safetensors file")?;
    let seconds: f32 =
        arguments.next().map_or(Ok(1.0), |text| text.parse()).context("the seconds")?;
    ensure!(seconds >= 0.1, "the encoder needs a tenth of a second");
    let device = Device::wgpu(DeviceKind::DefaultDevice);
    let config = GroupNormConfig::new(CHANNELS, CHANNELS);
    let theirs = Encoder::load(&path, config.init(&device), &device)?;
    let ours = Encoder::load(&path, gpunorm_burn::GroupNorm::new(&config, &device), &device)?;

    // A rising tone.
    let sweep = |index: usize| (index as f32 / SAMPLE_RATE * (900.0 + index as f32)).sin();
    let samples: Vec<_> = (0..(seconds * SAMPLE_RATE) as usize).map(sweep).collect();
    let audio = Tensor::<1>::from_floats(&samples[..], &device).unsqueeze::<3>();
    let with_theirs = || theirs.forward(audio.clone(), |norm, x| norm.forward(x));
    let with_ours = || ours.forward(audio.clone(), |norm, x| norm.forward(x));
    let largest = |x: Tensor<3>| x.abs().max().into_scalar::<f32>();
    let expected = with_theirs();
    let difference = largest(with_ours() - expected.clone()) / largest(expected);
    println!("on {}", device.identity().unwrap_or_default().name);
    println!("the features differ by {difference:.1e} of their size");
    ensure!(difference <= 1e-4, "that is too much");

    let x = ours.convolutions[0].forward(audio.clone());
    device.sync()?;
    let norms =
        time(&device, 15, [&|| theirs.norm.forward(x.clone()), &|| ours.norm.forward(x.clone())])?;
    for (name, [theirs, ours]) in
        [("norm", norms), ("encoder", time(&device, 3, [&with_theirs, &with_ours])?)]
    {
        println!("{name}: {theirs:.1} ms with burn's, {ours:.1} ms with gpunorm's");
    }
    Ok(())
}
