//! The `gpunorm` command line.

mod bench;
mod check;
mod device;
mod explain;
mod files;
mod options;
mod run;
mod workload;

use std::process::ExitCode;

use clap::Parser;

/// Neural-network normalization layers on any GPU, or on the CPU.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run a layer on tensor files
    Run(run::Args),
    /// Time a layer beside a copy of the same bytes
    Bench(bench::Args),
    /// Print the plan for a layer, with no device
    Explain(explain::Args),
    /// Compare every kernel with f64 on this machine, and time a few
    Check(check::Args),
    /// List the adapters, and what `--device auto` picks
    Devices,
}

/// A bar on standard error, which draws nothing unless that is a terminal.
fn progress_bar(steps: usize) -> indicatif::ProgressBar {
    let style = indicatif::ProgressStyle::with_template(
        "{spinner} {bar:30} {pos}/{len} {elapsed} {wide_msg}",
    );
    let bar = indicatif::ProgressBar::new(steps as u64)
        .with_style(style.expect("the template is valid"))
        .with_finish(indicatif::ProgressFinish::AndClear);
    bar.enable_steady_tick(std::time::Duration::from_millis(120));
    bar
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(error) if !error.use_stderr() || std::env::args_os().len() == 1 => error.exit(),
        Err(error) => {
            let text = error.to_string();
            eprintln!("{}", text.split("\nUsage:").next().unwrap_or_default().trim_end());
            return ExitCode::from(2);
        }
    };
    let result = match command {
        Command::Run(args) => run::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Devices => device::list(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error
        .downcast_ref::<std::io::Error>()
        .is_none_or(|io| io.kind() != std::io::ErrorKind::BrokenPipe)
    {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
