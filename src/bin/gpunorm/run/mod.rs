//! The `run` command.

mod centre;
mod job;

use anyhow::{Context, Result, ensure};
use gpunorm::{DType, Element, Gradients, Moments, Pass, Running, Slices, bf16, f16};

use self::centre::Centred;
use self::job::{Array, Job};
use crate::case::Kind;
use crate::device::DeviceOptions;
use crate::files::{Named, Output, Tensor};
use crate::options::{LayerOptions, blame};

/// Each T is FILE.npy or FILE:NAME.
#[derive(clap::Args)]
pub struct Args {
    /// The tensor: FILE.npy, or FILE:NAME in a .safetensors, .npz or .safetensors.index.json file, as is every T below
    #[arg(long, value_name = "T")]
    input: String,
    /// A .npy file for the result, or a .safetensors file for all results
    #[arg(long, value_name = "FILE")]
    output: String,
    /// [C], or [N,C] per sample; for layer and rms, the normalized axes' shape
    #[arg(long, value_name = "T|NUMBER", allow_hyphen_values = true)]
    scale: Option<String>,
    /// Shaped like the scale
    #[arg(long, value_name = "T|NUMBER", allow_hyphen_values = true)]
    bias: Option<String>,
    /// batch: the given mean; with --training, the running one
    #[arg(long, value_name = "T")]
    mean: Option<String>,
    /// batch: the given variance; with --training, the running one
    #[arg(long, value_name = "T")]
    var: Option<String>,
    /// Added before the activation
    #[arg(long, value_name = "T")]
    residual: Option<String>,
    /// Integers [N]: valid positions along the first spatial axis
    #[arg(long, value_name = "T")]
    lengths: Option<String>,
    /// Also run the backward pass, from this gradient of the output
    #[arg(long, value_name = "T")]
    grad_output: Option<String>,
    #[command(flatten)]
    layer: LayerOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let progress = crate::progress_bar(4).with_message("reading");
    let job = Job::new(args)?;
    let output = Output::prepare(&args.output)?;
    if output.is_npy {
        ensure!(
            job.input.stored.dtype() != DType::BF16,
            "--output: .npy cannot hold bf16; use .safetensors"
        );
        ensure!(
            job.grad_output.is_none(),
            "--output: .npy holds one tensor, which leaves no room for gradients; use .safetensors"
        );
        ensure!(
            job.running.is_none(),
            "--output: .npy holds one tensor, which leaves no room for the new running statistics; use .safetensors"
        );
    }
    let next = |stage: &'static str| {
        progress.inc(1);
        progress.set_message(stage);
    };
    match job.tensor.dtype() {
        DType::F32 => job.run::<f32>(args, output, next),
        DType::F16 => job.run::<f16>(args, output, next),
        DType::BF16 => job.run::<bf16>(args, output, next),
    }
}

impl Job {
    fn run<T: Element>(
        mut self,
        args: &Args,
        file: Output,
        next: impl Fn(&'static str),
    ) -> Result<()> {
        let (input, centres) = match &self.centred {
            Some(Centred { values, centres, .. }) => {
                (bytemuck::cast_slice(values).into(), &centres[..])
            }
            None => (self.input.elements::<T>(), &[][..]),
        };
        let [residual, grad_output] = [&self.residual, &self.grad_output]
            .map(|tensor| tensor.as_ref().map(Tensor::elements::<T>));
        next("opening the device");
        let norm = args.device.open_for_host_memory()?;
        let run = |pass, slices: Slices<T>| {
            norm.run_blocking(&self.layer, &self.tensor, pass, slices)
                .map_err(|error| blame(error, "--input"))
        };

        next("normalizing");
        let saves = self.kind != Kind::Batch
            && !file.is_npy
            && (!matches!(self.kind, Kind::Rms(_)) || grad_output.is_some());
        let sets = if saves { self.shapes.statistics.iter().product() } else { 0 };
        let mut moments: Vec<Moments> = zeros(sets)?;
        let mut output = zeros(input.len())?;
        let mut slices = if args.layer.in_place {
            output.copy_from_slice(&input);
            Slices::in_place(&mut output)
        } else {
            Slices::new(&input).output(&mut output)
        };
        if let Some(residual) = &residual {
            slices = slices.residual(residual);
        }
        if let Some([mean, var]) = &mut self.running {
            slices = slices.running(&mut mean.values, &mut var.values);
        }
        let strategy = if saves {
            run(Pass::ForwardWithStatistics, slices.statistics_out(&mut moments))
        } else {
            run(Pass::Forward, slices)
        }?;

        let gradient = |wanted: bool| wanted.then(|| zeros::<T>(input.len())).transpose();
        let mut grad_input = gradient(grad_output.is_some())?;
        let mut grad_residual = gradient(grad_output.is_some() && residual.is_some())?;
        let [mut grad_scale, mut grad_bias] =
            self.affine.map(|array| array.filter(|_| grad_output.is_some()));
        if let (Some(grad_output), Some(grad_input)) = (&grad_output, &mut grad_input) {
            let wanted = Gradients {
                input: true,
                residual: residual.is_some(),
                scale: grad_scale.is_some(),
                bias: grad_bias.is_some(),
            };
            let mut slices = Slices::new(&input).grad_output(grad_output).grad_input(grad_input);
            if let (Some(residual), Some(gradient)) = (&residual, &mut grad_residual) {
                slices = slices.residual(residual).grad_residual(gradient);
            }
            if let Some(gradient) = &mut grad_scale {
                slices = slices.grad_scale(&mut gradient.values);
            }
            if let Some(gradient) = &mut grad_bias {
                slices = slices.grad_bias(&mut gradient.values);
            }
            run(Pass::Backward(wanted), if saves { slices.statistics(&moments) } else { slices })?;
        }

        next("writing");
        if let (Some(centred), Some(gradient)) = (&self.centred, &mut grad_input) {
            centred.restore_gradient(bytemuck::cast_slice_mut(gradient));
        }
        if let Some([mean, var]) = &mut self.running {
            let Running { weight, unbiased } = args.layer.running();
            for (set, centre) in centres.iter().enumerate().filter(|(_, centre)| centre.count > 1) {
                let add = |old: &mut f32, rest: f64| {
                    *old = (f64::from(*old) + f64::from(weight) * rest) as f32
                };
                let seen =
                    f64::from(moments[set].m2) / (centre.count - usize::from(unbiased)) as f64;
                add(&mut mean.values[set], centre.value());
                add(&mut var.values[set], seen * (centre.divisor.powi(2) - 1.0));
            }
        }
        let centre = |set: usize| centres.get(set).map_or(0.0, |centre| centre.value());
        let divisor = |set: usize| centres.get(set).map_or(1.0, |centre| centre.divisor);
        let statistic = |of: &dyn Fn(usize, Moments) -> f64| {
            let values =
                moments.iter().enumerate().map(|(set, &moments)| of(set, moments) as f32).collect();
            (saves && !matches!(self.kind, Kind::Rms(_)))
                .then(|| Array { shape: self.shapes.statistics.clone(), values })
        };
        let [running_mean, running_var] = self.running.map_or([None, None], |both| both.map(Some));
        let tensors = [
            ("output", Some(output)),
            ("grad_input", grad_input),
            ("grad_residual", grad_residual),
        ];
        let arrays = [
            ("mean", statistic(&|set, moments| moments.mean() + centre(set))),
            ("var", statistic(&|set, moments| moments.variance() * divisor(set).powi(2))),
            ("running_mean", running_mean),
            ("running_var", running_var),
            ("grad_scale", grad_scale),
            ("grad_bias", grad_bias),
        ];
        let tensors = tensors.iter().filter_map(|(name, values)| {
            Some(
                Named::new(name, self.tensor.shape(), values.as_ref()?)
                    .in_type(self.input.stored.dtype()),
            )
        });
        let arrays = arrays.iter().filter_map(|(name, array)| {
            array.as_ref().map(|array| Named::new(name, &array.shape, &array.values))
        });
        file.write(
            &tensors.chain(arrays).collect::<Vec<_>>(),
            &strategy.map_or("cpu".into(), |strategy| strategy.to_string()),
        )
    }
}

fn zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).ok().context("--input: its results do not fit in memory")
}
