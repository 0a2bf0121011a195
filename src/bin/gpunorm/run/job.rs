//! Reads the files that `run` is given, and checks them against each other.

use anyhow::{Result, bail, ensure};
use gpunorm::{DType, Layer, Layout, Param, TensorDesc};

use super::Args;
use super::centre::{Around, Centred, Sets, centred};
use crate::files::{Stored, Tensor};
use crate::options::blame;
use gpunorm::reference::{Kind, Shapes};

/// An array of `f32`, with the shape that its file gave.
#[derive(Clone, Default)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Everything that the files and options say, checked against each other.
pub struct Job {
    pub kind: Kind,
    pub layer: Layer,
    pub tensor: TensorDesc,
    pub shapes: Shapes,
    pub input: Tensor,
    /// The input as it is computed, if it or the given mean is wider than `f32`.
    pub centred: Option<Centred>,
    pub residual: Option<Tensor>,
    pub grad_output: Option<Tensor>,
    /// The scale and the bias, where they are arrays.
    pub affine: [Option<Array>; 2],
    pub running: Option<[Array; 2]>,
}

impl Job {
    pub fn new(args: &Args) -> Result<Self> {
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
            read_param(option, &Tensor::open(option, argument)?, &shapes, options.layout(), false)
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
        let given_mean = args
            .mean
            .as_ref()
            .filter(|_| kind == Kind::Batch)
            .map(|mean| Tensor::open("--mean", mean))
            .transpose()?;
        if let (Kind::Batch, Some(var)) = (kind, &args.var) {
            check_variance(&Tensor::open("--var", var)?, options.eps)?;
        }
        let is_wide =
            input.stored.is_wide() || given_mean.as_ref().is_some_and(|mean| mean.stored.is_wide());
        let moves = is_wide && !input.shape.contains(&0);
        // The input is then moved by the mean, which leaves none to subtract.
        let mean = if moves { 0.0.into() } else { mean };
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
                file.check_range(option)?;
                return Ok((file.to_f32()[0].into(), None));
            }
            let array = read_param(option, &file, &shapes, options.layout(), true)?;
            Ok(((&array.values).into(), Some(array)))
        };
        let (scale, bias) = (
            affine("--scale", args.scale.as_deref(), 1.0)?,
            affine("--bias", args.bias.as_deref(), 0.0)?,
        );
        layer = layer.scale(scale.0).bias(bias.0);
        let lengths = args
            .lengths
            .as_ref()
            .map(|lengths| read_lengths(&Tensor::open("--lengths", lengths)?))
            .transpose()?;
        if let Some(lengths) = &lengths {
            layer = layer.lengths(lengths);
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
        let around = match (&given_mean, kind) {
            (Some(mean), _) => Around::GivenMean(mean),
            (None, Kind::Rms(_)) => Around::Zero,
            (None, _) => Around::OwnMean,
        };
        let sets = || Sets::new(kind, options.layout(), &input.shape, lengths);
        let centred = moves.then(|| centred(&input, sets(), around, options.eps)).transpose()?;
        let tensor = if moves {
            TensorDesc::new(DType::F32, options.layout(), &input.shape)
        } else {
            tensor
        };
        Ok(Self {
            kind,
            layer,
            tensor,
            shapes,
            input,
            centred,
            residual,
            grad_output,
            affine: [scale.1, bias.1],
            running,
        })
    }
}

/// Reads a parameter in its plain shape, or in one that broadcasts against the input.
fn read_param(
    option: &str,
    file: &Tensor,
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
    file.check_range(option)?;
    Ok(Array { values: file.to_f32(), shape: file.shape.clone() })
}

/// A subnormal `f32` keeps too few of a variance's digits.
fn check_variance(var: &Tensor, eps: f32) -> Result<()> {
    let is_lost = |var: &f64| *var > 0.0 && var + f64::from(eps) < f32::MIN_POSITIVE.into();
    match var.numbers().map(|var| var.value()).find(is_lost) {
        Some(var) => bail!("--var holds {var:e}, which with --eps is below the range of f32"),
        None => Ok(()),
    }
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
    file.numbers().map(|number| whole(number.value())).collect()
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
    file.check_range(option)?;
    Ok(file)
}
