//! The `check` command.

use std::io::Write;

use anyhow::{Result, ensure};
use gpunorm::{AutoNorm, Strategy};

use crate::case::{Outcome, Reference, sampler};
use crate::device::{DeviceName, DeviceOptions, describe};

#[derive(clap::Args)]
#[command(mut_arg("device", |device| device.default_value("gpu")))]
pub struct Args {
    /// Run each layer in all three types, not just one
    #[arg(long)]
    thorough: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let norm = args.device.open().map_err(|error| match args.device.device {
        DeviceName::Gpu => anyhow::anyhow!("{error:#}; --device cpu checks the CPU back end"),
        _ => error,
    })?;
    let mut out = std::io::stdout();
    writeln!(
        out,
        "gpunorm {} on {} {}",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
        std::env::consts::ARCH
    )?;
    let back_ends = if let AutoNorm::Gpu(gpu) = &norm {
        let (target, limits) = (gpu.target(), &gpu.target().limits);
        writeln!(out, "adapter: {}", describe(&gpu.device().adapter_info()))?;
        let (binding, buffers) = (
            limits.max_storage_buffer_binding_size >> 20,
            limits.max_storage_buffers_per_shader_stage,
        );
        writeln!(
            out,
            "limits: {binding} MiB per binding, {buffers} storage buffers, subgroups {}",
            if target.subgroup_size > 1 { "on" } else { "off" }
        )?;
        let strategies = args
            .device
            .strategy()
            .map_or(vec![Strategy::Split, Strategy::Fused], |strategy| vec![strategy]);
        strategies
            .into_iter()
            .map(|strategy| (strategy.to_string(), AutoNorm::Gpu(gpu.with_strategy(strategy))))
            .collect()
    } else {
        writeln!(out, "device: {norm}")?;
        vec![("cpu".into(), norm)]
    };

    let cases = sampler(if args.thorough { 3 } else { 1 });
    let progress = crate::progress_bar(cases.len());
    let (mut failures, mut worst) = (Vec::new(), 0f64);
    for case in progress.wrap_iter(cases.iter()) {
        progress.set_message(case.to_string());
        let data = case.data();
        let reference = Reference::new(case, &data);
        for (name, norm) in &back_ends {
            let outcome = pollster::block_on(Outcome::of(case, &data, norm))
                .map_err(|error| error.to_string());
            match outcome.and_then(|outcome| reference.verify(&outcome)) {
                Ok(error) => worst = worst.max(error),
                Err(fault) => failures.push(format!("FAIL {name} {case}: {fault}")),
            }
        }
    }
    progress.finish_and_clear();
    for failure in &failures {
        writeln!(out, "{failure}")?;
    }
    writeln!(
        out,
        "worst error against f64 in the passing cases: {:.1}% of what is allowed",
        100.0 * worst
    )?;
    writeln!(
        out,
        "{} passed, {} failed",
        cases.len() * back_ends.len() - failures.len(),
        failures.len()
    )?;
    ensure!(failures.is_empty(), "some results are wrong; please report the lines above");
    Ok(())
}
