//! Reads the files that `run` is given, and checks them against each other.

use anyhow::{Result, anyhow, bail, ensure};
use gpunorm::{DType, Layer, Operand, Param, TensorDesc};

use super::Args;
use super::addend::{Addend, exact_sums};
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

impl Array {
    fn read(option: &str, file: &Tensor) -> Result<Self> {
        file.check_range(option)?;
        Ok(Self { values: file.to_f32(), shape: file.shape.clone() })
    }
}

/// Everything that the files and options say, checked against each other.
pub struct Job {
    pub kind: Kind,
    pub layer: Layer,
    /// With the types that are computed, and with those of the files.
    pub tensor: TensorDesc,
    pub stored: TensorDesc,
    pub shapes: Shapes,
    pub input: Tensor,
    /// The input as it is computed, if it or the given mean is wider than `f32`.
    pub centred: Option<Centred>,
    pub residual: Option<Tensor>,
    pub addend: Option<Addend>,
    pub grad_output: Option<Tensor>,
    pub grad_sum: Option<Tensor>,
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
        let (axes, eps) = (&options.axes[..], options.eps());
        let validate = |layer: &Layer| {
            layer.validate(&tensor).map_err(|error| match error {
                gpunorm::Error::Axis { .. } if !axes.is_empty() => anyhow!("--axes: {error}"),
                _ => blame(error, "--input"),
            })
        };
        validate(&kind.layer(axes, 0.0.into(), 1.0.into()))?;
        let shapes = Shapes::new(kind, axes, options.layout(), &input.shape);

        let statistic =
            |option, argument| read_statistic(option, &Tensor::open(option, argument)?, &shapes);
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
            check_variance(&Tensor::open("--var", var)?, eps)?;
        }
        let is_wide =
            input.stored.is_wide() || given_mean.as_ref().is_some_and(|mean| mean.stored.is_wide());
        let moves = is_wide && !input.shape.contains(&0);
        // The input is then moved by the mean, which leaves none to subtract.
        let mean = if moves { 0.0.into() } else { mean };
        let mut layer = kind
            .layer(axes, mean, var)
            .eps(eps)
            .scale_offset(options.scale_offset)
            .activation(options.activation());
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
            let array = Array::read(option, &file)?;
            Ok(match *array.shape {
                [] => (array.values[0].into(), None),
                _ => (Param::from(&array.values).shape(&array.shape), Some(array)),
            })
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
        let addend =
            args.add.as_ref().map(|argument| Addend::open(argument, &input)).transpose()?;
        let whole = addend
            .as_ref()
            .filter(|addend| addend.is_whole)
            .map(|addend| addend.file.stored.dtype());
        if args.grad_sum.is_some() {
            ensure!(args.grad_output.is_some(), "--grad-sum needs --grad-output");
            ensure!(
                whole.is_some(),
                "--grad-sum needs an --add of the input's shape, or there is no sum"
            );
        }
        let output = options.output_dtype(tensor.dtype())?;
        let like_input = |option, argument: &Option<String>, follows| {
            argument
                .as_ref()
                .map(|argument| read_like(option, argument, &input, follows))
                .transpose()
        };
        let residual = like_input("--residual", &args.residual, None)?;
        let grad_output = like_input("--grad-output", &args.grad_output, Some(("output", output)))?;
        let grad_sum = like_input("--grad-sum", &args.grad_sum, whole.map(|dtype| ("sum", dtype)))?;
        let mut stored =
            tensor.clone().output_dtype(output).addend_dtype(whole.unwrap_or(tensor.dtype()));
        if let Some(dtype) = residual.as_ref().map(|file| file.stored.dtype()) {
            layer = layer.residual();
            stored = stored
                .with_dtype(Operand::Residual, dtype)
                .with_dtype(Operand::GradResidual, dtype);
        }
        if let Some(addend) = &addend {
            layer = addend.add_to(layer, moves);
        }
        validate(&layer)?;

        let around = match &given_mean {
            Some(mean) => Around::GivenMean(mean),
            None if kind.has_mean() => Around::OwnMean,
            None => Around::Zero,
        };
        let sets = || Sets::new(kind, &shapes, &input.shape, lengths);
        let numbers = || exact_sums(&input, addend.as_ref(), &shapes);
        // L2's epsilon stands beside a length, and the others' beside its square.
        let eps = if matches!(kind, Kind::L2(_)) { eps * eps } else { eps };
        let centred = moves.then(|| centred(numbers, sets(), around, eps)).transpose()?;
        ensure!(
            !(addend.is_some()
                && grad_output.is_some()
                && centred.as_ref().is_some_and(Centred::is_shrunk)),
            "--add: the squares of the sum are past the range of f32, so it has no gradient; scale the data"
        );
        let tensor = if moves {
            TensorDesc::new(DType::F32, options.layout(), &input.shape)
        } else {
            stored.clone()
        };
        Ok(Self {
            kind,
            layer,
            tensor,
            stored,
            shapes,
            input,
            centred,
            residual,
            addend,
            grad_output,
            grad_sum,
            affine: [scale.1, bias.1],
            running,
        })
    }
}

/// Reads a mean or a variance, which has one value for each channel.
fn read_statistic(option: &str, file: &Tensor, shapes: &Shapes) -> Result<Array> {
    let (channels, broadcast) = (&shapes.channels[..], shapes.broadcast(1));
    ensure!(
        [channels, &[&[1], channels].concat(), &broadcast, &broadcast[1..]]
            .contains(&&file.shape[..]),
        "{option} has shape {:?}, but the input needs {channels:?}",
        file.shape
    );
    Array::read(option, file)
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

/// Reads a tensor of the input's shape. A gradient `follows` the type of a named result.
fn read_like(
    option: &str,
    argument: &str,
    input: &Tensor,
    follows: Option<(&str, DType)>,
) -> Result<Tensor> {
    let file = Tensor::open(option, argument)?;
    ensure!(
        file.shape == input.shape,
        "{option} has shape {:?}, but the input has {:?}",
        file.shape,
        input.shape
    );
    if let Some((result, dtype)) = follows {
        let fits = dtype == DType::F32 || file.stored == Stored::Float(dtype);
        ensure!(fits, "{option} has type {}, but the {result} has {dtype}", file.stored.dtype());
    }
    file.check_range(option)?;
    Ok(file)
}
