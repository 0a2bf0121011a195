//! The `run` command.

use anyhow::{Context, Result, bail, ensure};
use gpunorm::{
    DType, Element, Gradients, Layer, Layout, Moments, Param, Pass, Slices, TensorDesc, bf16, f16,
};

use crate::case::{Kind, Shapes};
use crate::device::DeviceOptions;
use crate::files::{Named, Output, Stored, Tensor};
use crate::options::{LayerOptions, blame};

/// Each T is FILE.npy or FILE.safetensors:NAME.
#[derive(clap::Args)]
pub struct Args {
    /// The tensor: FILE.npy or FILE.safetensors:NAME, as is every T below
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

impl Args {
    fn sources(&self) -> Vec<&str> {
        let Self { scale, bias, mean, var, residual, lengths, grad_output, .. } = self;
        let optional = [scale, bias, mean, var, residual, lengths, grad_output];
        optional.into_iter().flatten().chain([&self.input]).map(String::as_str).collect()
    }
}

/// An array of `f32`, with the shape that its file gave.
#[derive(Clone, Default)]
struct Array {
    shape: Vec<usize>,
    values: Vec<f32>,
}

/// Everything that the files and options say, checked against each other.
struct Job {
    kind: Kind,
    layer: Layer,
    tensor: TensorDesc,
    shapes: Shapes,
    input: Tensor,
    residual: Option<Tensor>,
    grad_output: Option<Tensor>,
    /// The scale and the bias, where they are arrays.
    affine: [Option<Array>; 2],
    running: Option<[Array; 2]>,
}

pub fn run(args: &Args) -> Result<()> {
    let progress = crate::progress_bar(4).with_message("reading");
    let job = Job::new(args)?;
    let output = Output::prepare(&args.output, &args.sources())?;
    if output.is_npy {
        ensure!(
            job.tensor.dtype() != DType::BF16,
            "--output: .npy cannot hold bf16; use .safetensors"
        );
        ensure!(
            job.grad_output.is_none(),
            "--output: .npy holds one tensor, which leaves no room for gradients; use .safetensors"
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
    fn new(args: &Args) -> Result<Self> {
        let (options, kind) = (&args.layer, args.layer.kind()?);
        ensure!(
            !(options.in_place && args.grad_output.is_some()),
            "--in-place overwrites the input, which --grad-output still needs"
        );
        let input = Tensor::open("--input", &args.input)?;
        let tensor = TensorDesc::new(input.stored.dtype(), options.layout(), &input.shape);
        let validate =
            |layer: &Layer| layer.validate(&tensor).map_err(|error| blame(error, "--input"));
        validate(&kind.layer(0.0.into(), 1.0.into()))?;
        let shapes = Shapes::new(kind, options.layout(), &input.shape);

        let statistic = |option, argument| {
            read_param(option, Tensor::open(option, argument)?, &shapes, options.layout(), false)
        };
        let statistics = match (kind, &args.mean, &args.var) {
            (Kind::Batch | Kind::BatchTraining, Some(mean), Some(var)) => {
                Some([statistic("--mean", mean)?, statistic("--var", var)?])
            }
            (Kind::Batch, None, None) => {
                bail!("--mean and --var are needed for batch norm, unless it is --training")
            }
            (_, None, None) => None,
            (Kind::Batch | Kind::BatchTraining, None, _) => bail!("--mean is needed with --var"),
            (Kind::Batch | Kind::BatchTraining, _, None) => bail!("--var is needed with --mean"),
            _ => bail!("--mean and --var apply only to batch norm"),
        };
        let [mean, var] = statistics.clone().unwrap_or_default().map(|array| array.values.into());
        let mut layer = kind.layer(mean, var).eps(options.eps).activation(options.activation());
        let running = statistics.filter(|_| kind == Kind::BatchTraining);
        if running.is_some() {
            layer = layer.running(options.running());
        }

        let affine = |option, argument: Option<&str>, default| -> Result<(Param, Option<Array>)> {
            let file = match argument.map(|argument| (argument, argument.parse::<f32>())) {
                None => return Ok((Param::Scalar(default), None)),
                Some((_, Ok(number))) if number.is_finite() => return Ok((number.into(), None)),
                Some((argument, Ok(_))) => {
                    bail!("{option} must be finite in f32, but is {argument}")
                }
                Some((argument, Err(_))) => Tensor::open(option, argument)?,
            };
            if file.shape.is_empty() {
                return Ok((file.elements::<f32>()[0].into(), None));
            }
            let array = read_param(option, file, &shapes, options.layout(), true)?;
            Ok(((&array.values).into(), Some(array)))
        };
        let (scale, bias) = (
            affine("--scale", args.scale.as_deref(), 1.0)?,
            affine("--bias", args.bias.as_deref(), 0.0)?,
        );
        layer = layer.scale(scale.0).bias(bias.0);
        if let Some(lengths) = &args.lengths {
            layer = layer.lengths(read_lengths(&Tensor::open("--lengths", lengths)?)?);
        }
        let like_input = |option, argument: &Option<String>| {
            argument.as_ref().map(|argument| read_like(option, argument, &input)).transpose()
        };
        let (residual, grad_output) = (
            like_input("--residual", &args.residual)?,
            like_input("--grad-output", &args.grad_output)?,
        );
        if residual.is_some() {
            layer = layer.residual();
        }
        validate(&layer)?;
        Ok(Self {
            kind,
            layer,
            tensor,
            shapes,
            input,
            residual,
            grad_output,
            affine: [scale.1, bias.1],
            running,
        })
    }

    fn run<T: Element>(
        mut self,
        args: &Args,
        file: Output,
        next: impl Fn(&'static str),
    ) -> Result<()> {
        let input = self.input.elements::<T>();
        let [residual, grad_output] = [&self.residual, &self.grad_output]
            .map(|tensor| tensor.as_ref().map(Tensor::elements::<T>));
        next("opening the device");
        let norm = args.device.open()?;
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
        let statistic = |of: fn(Moments) -> f64| {
            let values = moments.iter().map(|&moments| of(moments) as f32).collect();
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
            ("mean", statistic(Moments::mean)),
            ("var", statistic(Moments::variance)),
            ("running_mean", running_mean),
            ("running_var", running_var),
            ("grad_scale", grad_scale),
            ("grad_bias", grad_bias),
        ];
        let tensors = tensors.iter().filter_map(|(name, values)| {
            Some(Named::new(name, self.tensor.shape(), values.as_ref()?))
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

/// Reads a parameter in its plain shape, or in one that broadcasts against the input.
fn read_param(
    option: &str,
    file: Tensor,
    shapes: &Shapes,
    layout: Layout,
    may_vary: bool,
) -> Result<Array> {
    let Shapes { channels, samples, rank, .. } = shapes;
    let per_sample = |samples| [&[samples], &channels[..]].concat();
    let broadcast = |samples| {
        let ones = vec![1; rank.saturating_sub(channels.len() + 1)];
        let channels_last = layout == Layout::Nhwc || shapes.trailing;
        if channels_last {
            [&[samples], &ones[..], channels].concat()
        } else {
            [&[samples], &channels[..], &ones].concat()
        }
    };
    let mut accepted =
        vec![channels.clone(), per_sample(1), broadcast(1), broadcast(1)[1..].to_vec()];
    let may_vary = may_vary && channels.len() < *rank;
    if may_vary {
        accepted.push(broadcast(*samples));
        // Against [N, T, C], a layer norm's [N, C] could as well mean one for each T.
        accepted.extend((!shapes.trailing).then(|| per_sample(*samples)));
    }
    let other = accepted
        .last()
        .filter(|_| may_vary)
        .map_or(String::new(), |shape| format!(", or {shape:?} to differ by sample"));
    ensure!(
        accepted.contains(&file.shape),
        "{option} has shape {:?}, but the input needs {channels:?}{other}",
        file.shape
    );
    Ok(Array { values: file.elements::<f32>().into_owned(), shape: file.shape })
}

fn read_lengths(file: &Tensor) -> Result<Vec<u32>> {
    ensure!(
        file.shape.len() <= 1,
        "--lengths has shape {:?}, but needs one integer for each sample",
        file.shape
    );
    let whole = |number: f64| {
        ensure!(
            f64::from(number as u32) == number,
            "--lengths holds {number}, but a length is a whole number from 0 to the size of the axis"
        );
        Ok(number as u32)
    };
    file.numbers().map(whole).collect()
}

fn read_like(option: &str, argument: &str, input: &Tensor) -> Result<Tensor> {
    let (file, dtype) = (Tensor::open(option, argument)?, input.stored.dtype());
    ensure!(
        file.shape == input.shape,
        "{option} has shape {:?}, but the input has {:?}",
        file.shape,
        input.shape
    );
    let fits = dtype == DType::F32 || file.stored == Stored::Float(dtype);
    ensure!(fits, "{option} has type {}, but the input has {dtype}", file.stored.dtype());
    Ok(file)
}
