//! The `bench` command.

mod read_back;
mod rig;
mod slices;
mod timing;

use std::io::Write;

use anyhow::{Context, Result, anyhow, ensure};
use gpunorm::{AutoNorm, DType, GpuNorm, Plan, Strategy, bf16, f16};

use self::rig::Rig;
use self::timing::Timer;
use crate::case::{Affine, Case, Data, Kind, Reference};
use crate::device::DeviceOptions;
use crate::options::{LayerOptions, blame};

/// The data and its f64 answer take several times as much host memory.
const MOST_ELEMENTS: usize = 1 << 30;

#[derive(Clone, Copy, clap::ValueEnum)]
enum TypeName {
    F32,
    F16,
    Bf16,
}

#[derive(clap::Args)]
pub struct Args {
    /// N,C,... whatever the layout
    #[arg(long, required = true, value_delimiter = ',', action = clap::ArgAction::Set)]
    shape: Vec<usize>,
    /// The element type
    #[arg(long, default_value = "f32")]
    dtype: TypeName,
    /// Print a line of JSON for each row
    #[arg(long)]
    json: bool,
    /// One scale for all channels [default: one for each]
    #[arg(long, value_name = "NUMBER", allow_hyphen_values = true)]
    scale: Option<f32>,
    /// One bias for all channels [default: one for each, or none for rms]
    #[arg(long, value_name = "NUMBER", allow_hyphen_values = true)]
    bias: Option<f32>,
    /// Add a residual
    #[arg(long)]
    with_residual: bool,
    /// Time the backward pass, with all its gradients
    #[arg(long)]
    backward: bool,
    /// Time the GPU from host slices, beside a bare upload, copy and read-back
    #[arg(long)]
    slices: bool,
    /// Rotate over this many MB of GPU buffers, to defeat the cache; 0 reuses one pair
    #[arg(long, default_value_t = 400, value_name = "MB")]
    rotate: u32,
    /// Take the median of this many timings
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    layer: LayerOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

struct Settings<'a> {
    rounds: usize,
    reference: &'a Reference<'a>,
}

fn wrong(fault: String) -> anyhow::Error {
    anyhow!("the result is wrong: {fault}")
}

#[derive(Default, serde::Serialize)]
struct Row {
    asked: String,
    /// What ran.
    strategy: String,
    micros: f64,
    copy_micros: f64,
    dispatches: usize,
    bytes_moved: u64,
    scratch_bytes: u64,
    /// The worst error against f64, as a share of what is allowed.
    error: f64,
    device: String,
}

impl Row {
    fn planned(asked: Strategy, plan: &Plan, error: f64) -> Self {
        Self {
            asked: asked.to_string(),
            strategy: plan.strategy().to_string(),
            dispatches: plan.dispatches(),
            bytes_moved: plan.bytes_moved(),
            scratch_bytes: plan.scratch_size(),
            error,
            ..Self::default()
        }
    }

    /// Counts each tensor once, since what comes from the cache cannot be told.
    fn on_cpu(case: &Case, error: f64) -> Self {
        let backward = usize::from(case.backward.is_some());
        let tensors = 2 + backward + usize::from(case.residual) * (1 + backward);
        let bytes_moved = (tensors * case.elements() * case.dtype.size()) as u64;
        Self { asked: "cpu".into(), strategy: "cpu".into(), bytes_moved, error, ..Self::default() }
    }

    /// `micros` starts with the copy's.
    fn timed(rows: Vec<Self>, micros: &[f64]) -> Vec<Self> {
        rows.into_iter()
            .zip(&micros[1..])
            .map(|(row, &own)| Self { micros: own, copy_micros: micros[0], ..row })
            .collect()
    }
}

impl Args {
    fn case(&self) -> Result<Case> {
        let options = &self.layer;
        ensure!(
            !(options.in_place && self.backward),
            "--in-place overwrites the input, which --backward still needs"
        );
        let dtype = match self.dtype {
            TypeName::F32 => DType::F32,
            TypeName::F16 => DType::F16,
            TypeName::Bf16 => DType::BF16,
        };
        let plain = Case::new(options.kind()?, dtype, options.layout(), &self.shape);
        let case = Case {
            eps: options.eps,
            scale: self.scale.map_or(plain.scale, Affine::Scalar),
            bias: self.bias.map_or(plain.bias, Affine::Scalar),
            activation: options.activation(),
            residual: self.with_residual,
            running: (plain.kind == Kind::BatchTraining).then(|| options.running()),
            in_place: options.in_place,
            ..plain
        };
        let layer =
            case.kind.layer(0.0.into(), 1.0.into()).eps(case.eps).activation(case.activation);
        layer.validate(&case.tensor()).map_err(|error| blame(error, "--shape"))?;
        ensure!(
            (1..=MOST_ELEMENTS).contains(&case.elements()),
            "--shape: bench takes from 1 to 2^30 elements"
        );
        Ok(if self.backward { case.with_backward() } else { case })
    }
}

pub fn run(args: &Args) -> Result<()> {
    let case = args.case()?;
    let norm = args.device.open()?;
    let progress = crate::progress_bar(2).with_message("making data and its f64 answer");
    let data = case.data();
    let reference = Reference::new(&case, &data);
    let settings = Settings { rounds: args.rounds.into(), reference: &reference };

    progress.inc(1);
    progress.set_message("checking and timing");
    let strategies = args
        .device
        .strategy()
        .map_or(vec![Strategy::Auto, Strategy::Split, Strategy::Fused], |strategy| vec![strategy]);
    let norms: Vec<_> = match &norm {
        AutoNorm::Gpu(gpu) => {
            strategies.iter().map(|&strategy| AutoNorm::Gpu(gpu.with_strategy(strategy))).collect()
        }
        AutoNorm::Cpu(_) => vec![norm.clone()],
    };
    let rows = match (&norm, case.dtype) {
        (AutoNorm::Gpu(gpu), _) if !args.slices => on_buffers(
            gpu,
            &strategies,
            &case,
            &data,
            u64::from(args.rotate) * 1_000_000,
            &settings,
        ),
        (_, DType::F32) => slices::measure::<f32>(&norms, &case, &data, &settings),
        (_, DType::F16) => slices::measure::<f16>(&norms, &case, &data, &settings),
        (_, DType::BF16) => slices::measure::<bf16>(&norms, &case, &data, &settings),
    };
    progress.finish_and_clear();
    let rows = rows.map_err(|error| {
        error.downcast().map_or_else(|other| other, |error| blame(error, "--shape"))
    })?;
    print(rows, &case, &norm, args.json)
}

fn on_buffers(
    gpu: &GpuNorm,
    strategies: &[Strategy],
    case: &Case,
    data: &Data,
    rotation: u64,
    settings: &Settings,
) -> Result<Vec<Row>> {
    // A software adapter is bound by its arithmetic, not by memory.
    let rig = &Rig::new(gpu, case, data, if rig::is_software(gpu) { 0 } else { rotation })
        .context("--shape")?;
    let (mut rows, mut recorders) = (Vec::new(), vec![rig.copy()]);
    for &strategy in strategies {
        let (plan, recorder) = rig.layer(strategy)?;
        rows.push(Row::planned(
            strategy,
            &plan,
            rig.verify(&recorder, settings.reference).map_err(wrong)?,
        ));
        recorders.push(recorder);
    }
    let mut timers: Vec<_> = recorders
        .iter()
        .map(|recorder| Box::new(|calls| rig.time(recorder, calls)) as Timer)
        .collect();
    Ok(Row::timed(rows, &timing::medians(&mut timers, settings.rounds)))
}

fn print(rows: Vec<Row>, case: &Case, norm: &AutoNorm, json: bool) -> Result<()> {
    let mut out = std::io::stdout();
    let bytes = (case.elements() * case.dtype.size()) as f64;
    if !json {
        let copy = rows[0].copy_micros;
        writeln!(
            out,
            "{case} on {norm}\ncopy: {copy:.1} µs, {:.1} GB/s",
            2.0 * bytes / copy / 1e3
        )?;
        writeln!(
            out,
            "{:<12} {:<12} {:>12} {:>8} {:>11} {:>14}",
            "asked", "ran", "µs", "copies", "dispatches", "tensors moved"
        )?;
    }
    for row in rows {
        if json {
            writeln!(out, "{}", serde_json::to_string(&Row { device: norm.to_string(), ..row })?)?;
        } else {
            let Row { asked, strategy, micros, copy_micros, dispatches, .. } = &row;
            let (copies, moved) = (micros / copy_micros, row.bytes_moved as f64 / bytes);
            writeln!(
                out,
                "{asked:<12} {strategy:<12} {micros:>12.1} {copies:>8.2} {dispatches:>11} {moved:>14.1}"
            )?;
        }
    }
    Ok(())
}
