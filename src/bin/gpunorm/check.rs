//! The `check` command.

use std::io::Write;

use anyhow::{Result, ensure};
use gpunorm::reference::{Case, Check, Kind, checks, sampler};
use gpunorm::{Aliasing, AutoNorm, DType, GpuNorm, Layout, Pass, Rig, Strategy, Turns};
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
            sampler(if args.thorough { 3 } else { 1 }).into_iter().map(Check::from).collect()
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
        print_speeds(gpu, &mut out)?;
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

/// Instance norm, split and fused, beside a copy.
fn print_speeds(gpu: &GpuNorm, out: &mut impl Write) -> Result<()> {
    let rotation = Rig::usual_rotation(gpu);
    let samples = if rotation > 0 { 32 } else { 4 };
    writeln!(
        out,
        "\n{:<38} {:>9} {:>7} {:>13} {:>13}",
        "", "copy, µs", "GB/s", "split, copies", "fused, copies"
    )?;
    for (dtype, layout) in [(DType::F32, Layout::Nchw), (DType::F16, Layout::Nhwc)] {
        let case = Case::new(Kind::Instance, dtype, layout, &[samples, 256, 32, 32]);
        let (layer, tensor) = (case.layer_on_buffers(), case.tensor());
        let [split, fused] = [Strategy::Split, Strategy::Fused]
            .map(|strategy| gpu.with_strategy(strategy).plan(&layer, &tensor, Pass::Forward));
        let (split, fused, apart) = (split?, fused?, Aliasing::default());
        let rig = Rig::new(gpu, &split, rotation)?;
        let contenders = [rig.copy()?, rig.bind(&split, &apart)?, rig.bind(&fused, &apart)?];
        let micros = block_on(rig.median_micros(&contenders, Turns::rounds(5)))?;
        let (copy, speed) = (micros[0], 2.0 * tensor.buffer_size() as f64 / micros[0] / 1e3);
        let fused =
            (fused.strategy() == Strategy::Fused).then(|| format!("{:.2}", micros[2] / copy));
        let fused = fused.unwrap_or("does not fit".into());
        writeln!(
            out,
            "{case:<38} {copy:>9.1} {speed:>7.1} {:>13.2} {fused:>13}",
            micros[1] / copy
        )?;
    }
    Ok(())
}
