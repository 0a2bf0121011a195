//! The `bench` command.

mod buffers;
mod report;
mod slices;

use anyhow::{Result, anyhow, ensure};
use gpunorm::reference::{Case, Data, Outcome, Reference};
use gpunorm::{AutoNorm, GpuNorm, Plan, Strategy, Turns};

use self::report::Row;
use crate::device::DeviceOptions;
use crate::options::blame;
use crate::workload::WorkloadOptions;

/// The data and its f64 answer take several times as much host memory.
const MOST_ELEMENTS: usize = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: WorkloadOptions,
    /// Print a line of JSON for each row
    #[arg(long)]
    json: bool,
    /// Run the tuner from --strategy and --tuning, and time its candidates and its pick again
    #[arg(long, conflicts_with = "slices")]
    tune: bool,
    /// The tuner's time
    #[arg(long, default_value = "1", value_name = "SECONDS", requires = "tune", value_parser = seconds)]
    budget: std::time::Duration,
    /// Time the GPU from host slices, beside a bare upload, copy and read-back
    #[arg(long)]
    slices: bool,
    /// Rotate over this many MB of GPU buffers, to defeat the cache; 0 reuses one pair [default: 400 on a discrete GPU, 0 on a software adapter, otherwise 64]
    #[arg(long, value_name = "MB")]
    rotate: Option<u32>,
    /// Take the median of this many timings
    #[arg(long, default_value_t = 11, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// For `scripts/compare`: answer each line `layer N` or `copy N` with the seconds that N calls on slices take
    #[arg(long, hide = true)]
    serve: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

fn seconds(text: &str) -> Result<std::time::Duration> {
    Ok(std::time::Duration::try_from_secs_f64(text.parse()?)?)
}

/// What is timed, and how.
struct Job<'a> {
    case: &'a Case,
    data: &'a Data,
    reference: Reference<'a>,
    turns: Turns,
}

impl Job<'_> {
    /// The worst error, as a share of what is allowed.
    fn verify(&self, outcome: &Outcome) -> Result<f64> {
        self.reference.verify(outcome).map_err(|fault| anyhow!("the result is wrong: {fault}"))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let case = args.workload.case()?;
    ensure!(
        (1..=MOST_ELEMENTS).contains(&case.elements()),
        "--shape: bench takes from 1 to 2^30 elements"
    );
    let norm = args.device.open()?;
    ensure!(
        !args.tune || matches!(norm, AutoNorm::Gpu(_)),
        "--tune: the CPU has no plans to choose from; --device gpu also takes a software adapter"
    );
    let progress = crate::progress_bar(2).with_message("making data and its f64 answer");
    let data = case.data();
    let (reference, turns) = (Reference::new(&case, &data), Turns::rounds(args.rounds.into()));
    let job = Job { case: &case, data: &data, reference, turns };

    if args.serve {
        progress.finish_and_clear();
        return slices::serve(&norm, &job);
    }
    progress.inc(1);
    progress.set_message("checking and timing");
    let rows = measure(args, &norm, &job);
    progress.finish_and_clear();
    let rows = rows.map_err(|error| {
        error.downcast().map_or_else(|other| other, |error| blame(error, "--shape"))
    })?;
    report::print(rows, &case, &norm, args.json)
}

fn measure(args: &Args, norm: &AutoNorm, job: &Job) -> Result<Vec<Row>> {
    let AutoNorm::Gpu(gpu) = norm else { return slices::on_cpu(norm, job) };
    let plans = plans(args, gpu, job)?;
    if args.slices {
        slices::on_gpu(gpu, &plans, job)
    } else {
        buffers::measure(
            gpu,
            &plans,
            args.rotate.map(|megabytes| u64::from(megabytes) * 1_000_000),
            job,
        )
    }
}

/// A plan for each row, with what was asked for.
fn plans(args: &Args, gpu: &GpuNorm, Job { case, data, .. }: &Job) -> Result<Vec<(String, Plan)>> {
    let (layer, tensor, pass) = (case.layer(data), case.tensor(), case.last_pass());
    if args.tune {
        let tuned = gpu.tune_blocking(&layer, &tensor, pass, args.budget)?;
        let candidates =
            tuned.candidates.into_iter().map(|own| (own.plan.choice().to_string(), own.plan));
        return Ok(candidates.chain([("tuned".into(), tuned.plan)]).collect());
    }
    let strategies = if args.device.planning.picks_a_plan() {
        vec![gpu.target().strategy]
    } else {
        vec![Strategy::Auto, Strategy::Split, Strategy::Fused]
    };
    let plan = |strategy: Strategy| {
        Ok((strategy.to_string(), gpu.with_strategy(strategy).plan(&layer, &tensor, pass)?))
    };
    strategies.into_iter().map(plan).collect()
}
