//! The `check` command.

use std::io::Write;

use anyhow::{Result, ensure};
use gpunorm::reference::{checks, slice_checks, speeds};
use gpunorm::{AutoNorm, GpuNorm};
use pollster::block_on;

use crate::device::{DeviceName, DeviceOptions, describe};

#[derive(clap::Args)]
#[command(mut_arg("device", |device| device.default_value("gpu")))]
pub struct Args {
    /// Run each layer in all three types and under each strategy, not just one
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
    let (version, os, arch) =
        (env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH);
    writeln!(out, "gpunorm {version} on {os} {arch}")?;
    let mut checks = match &norm {
        AutoNorm::Gpu(gpu) => {
            describe_gpu(gpu, &mut out)?;
            checks(args.thorough)
        }
        AutoNorm::Cpu(_) => {
            writeln!(out, "device: {norm}")?;
            slice_checks(args.thorough)
        }
    };
    if let Some(strategy) = args.device.planning.strategy() {
        checks.iter_mut().for_each(|check| check.choice += &format!(",{strategy}"));
    }

    let progress = crate::progress_bar(checks.len());
    let (mut failures, mut worst) = (Vec::new(), 0f64);
    for check in progress.wrap_iter(checks.iter()) {
        progress.set_message(check.to_string());
        let verdict = match &norm {
            AutoNorm::Gpu(gpu) => block_on(check.on_gpu(gpu)),
            AutoNorm::Cpu(_) => block_on(check.on_slices(&norm)),
        };
        match verdict {
            Ok(error) => worst = worst.max(error),
            Err(fault) => failures.push(format!("FAIL {check}: {fault}")),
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
    writeln!(out, "{} passed, {} failed", checks.len() - failures.len(), failures.len())?;
    ensure!(failures.is_empty(), "some results are wrong; please report the lines above");
    if let AutoNorm::Gpu(gpu) = &norm {
        writeln!(out, "\n{}", block_on(speeds(gpu))?)?;
    }
    Ok(())
}

fn describe_gpu(gpu: &GpuNorm, out: &mut impl Write) -> Result<()> {
    let (target, limits) = (gpu.target(), &gpu.target().limits);
    writeln!(out, "adapter: {}", describe(&gpu.device().adapter_info()))?;
    Ok(writeln!(
        out,
        "limits: {} MiB per binding, {} storage buffers, subgroups {}; timings are planned as {}",
        limits.max_storage_buffer_binding_size >> 20,
        limits.max_storage_buffers_per_shader_stage,
        if target.subgroup_size > 1 { "on" } else { "off" },
        target.choice(),
    )?)
}
