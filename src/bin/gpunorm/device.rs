//! The options that pick a device, and the `devices` command.

use std::io::Write;

use anyhow::{Context, Result};
use clap::ValueEnum;
use gpunorm::{AutoNorm, CpuNorm, GpuNorm, Strategy, Target, Tuning, wgpu};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DeviceName {
    /// For `run`, the CPU, which is faster on host memory; otherwise a hardware GPU if there is one
    Auto,
    /// Any adapter, software ones too; WGPU_BACKEND and WGPU_ADAPTER_NAME apply
    Gpu,
    /// The SIMD back end
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum StrategyName {
    Auto,
    Split,
    Fused,
    Cooperative,
}

#[derive(Clone, Copy, ValueEnum)]
enum LimitsName {
    Adapter,
    Webgpu,
    Downlevel,
}

/// The options that shape a plan.
#[derive(clap::Args)]
pub struct PlanningOptions {
    /// How the GPU dispatches the stages [default: auto]
    #[arg(long)]
    strategy: Option<StrategyName>,
    /// A preset (discrete, integrated, mobile or software), or what `bench --tune` printed [default: the adapter's preset]
    #[arg(long, value_name = "CHOICE")]
    tuning: Option<String>,
    /// Hold the GPU to these limits and their features
    #[arg(long, default_value = "adapter")]
    limits: LimitsName,
    /// On a software adapter, run the kernels that a hardware GPU would get
    #[arg(long)]
    hardware_kernels: bool,
}

#[derive(clap::Args)]
pub struct DeviceOptions {
    /// Where to run
    #[arg(long, default_value = "auto")]
    pub device: DeviceName,
    #[command(flatten)]
    pub planning: PlanningOptions,
}

impl PlanningOptions {
    pub fn strategy(&self) -> Option<Strategy> {
        self.strategy.map(|name| match name {
            StrategyName::Auto => Strategy::Auto,
            StrategyName::Split => Strategy::Split,
            StrategyName::Fused => Strategy::Fused,
            StrategyName::Cooperative => Strategy::Cooperative,
        })
    }

    pub fn picks_a_plan(&self) -> bool {
        self.strategy.is_some() || self.tuning.is_some()
    }

    /// The limits that were asked for, unless those are the adapter's.
    fn limits(&self) -> Option<wgpu::Limits> {
        match self.limits {
            LimitsName::Adapter => None,
            LimitsName::Webgpu => Some(wgpu::Limits::defaults()),
            LimitsName::Downlevel => Some(wgpu::Limits::downlevel_defaults()),
        }
    }

    fn apply(&self, target: &Target) -> Result<Target> {
        let mut choice = target.choice();
        if self.hardware_kernels && choice.tuning == Tuning::SOFTWARE {
            choice.tuning = Tuning::DISCRETE;
        }
        if let Some(text) = &self.tuning {
            choice = choice.changed(text).context("--tuning")?;
        }
        choice.strategy = self.strategy().unwrap_or(choice.strategy);
        Ok(target.with_choice(choice))
    }

    /// A desktop GPU stands in for the adapter.
    pub fn without_a_device(&self) -> Result<Target> {
        let mut target = Target::default();
        target.subgroup_size = if self.limits().is_none() { 32 } else { 1 };
        target.limits = self.limits().unwrap_or(wgpu::Limits {
            max_buffer_size: 1 << 32,
            max_storage_buffer_binding_size: 1 << 31,
            max_storage_buffers_per_shader_stage: 16,
            max_compute_invocations_per_workgroup: 1024,
            max_compute_workgroup_size_x: 1024,
            max_compute_workgroup_storage_size: 32 << 10,
            ..target.limits
        });
        self.apply(&target)
    }
}

impl DeviceOptions {
    pub fn open_for_host_memory(&self) -> Result<AutoNorm> {
        if self.device == DeviceName::Auto { Ok(AutoNorm::new()) } else { self.open() }
    }

    /// Prefers a hardware GPU.
    pub fn open(&self) -> Result<AutoNorm> {
        let gpu = match self.device {
            DeviceName::Gpu => Some(
                self.open_gpu(&pollster::block_on(GpuNorm::find_adapter()).context("--device")?)?,
            ),
            DeviceName::Auto => {
                hardware_adapter().map(|adapter| self.open_gpu(&adapter)).transpose()?
            }
            DeviceName::Cpu => None,
        };
        Ok(gpu.map_or_else(|| AutoNorm::Cpu(CpuNorm::new()), AutoNorm::Gpu))
    }

    fn open_gpu(&self, adapter: &wgpu::Adapter) -> Result<GpuNorm> {
        let opened = match self.planning.limits() {
            None => pollster::block_on(GpuNorm::from_adapter(adapter)),
            Some(limits) => pollster::block_on(GpuNorm::from_adapter_within(
                adapter,
                wgpu::Features::TIMESTAMP_QUERY,
                limits,
            )),
        };
        let gpu = opened.context("--device")?;
        Ok(gpu.with_choice(self.planning.apply(gpu.target())?.choice()))
    }
}

fn hardware_adapter() -> Option<wgpu::Adapter> {
    pollster::block_on(GpuNorm::find_adapter())
        .ok()
        .filter(|adapter| adapter.get_info().device_type != wgpu::DeviceType::Cpu)
}

pub fn describe(info: &wgpu::AdapterInfo) -> String {
    let wgpu::AdapterInfo { name, backend, device_type, driver, driver_info, .. } = info;
    let kind = if *device_type == wgpu::DeviceType::Cpu {
        "software".into()
    } else {
        format!("{device_type:?}")
    };
    format!("{name}: {backend}, {kind}, {}", format!("{driver} {driver_info}").trim())
}

pub fn list() -> Result<()> {
    let mut out = std::io::stdout();
    for adapter in pollster::block_on(GpuNorm::adapters()) {
        let subgroups = if !GpuNorm::useful_features(&adapter).contains(wgpu::Features::SUBGROUP) {
            "no subgroups"
        } else {
            "subgroups"
        };
        let binding = adapter.limits().max_storage_buffer_binding_size >> 20;
        writeln!(
            out,
            "gpu   {}, {subgroups}, {binding} MiB per binding",
            describe(&adapter.get_info())
        )?;
    }
    writeln!(
        out,
        "cpu   {}, {} threads",
        CpuNorm::new().instruction_set(),
        rayon::current_num_threads()
    )?;
    let preferred = hardware_adapter().map_or("the same".into(), |adapter| adapter.get_info().name);
    writeln!(out, "auto  {} for run, and {preferred} for bench", AutoNorm::new())?;
    Ok(())
}
