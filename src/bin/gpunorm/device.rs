//! The options that pick a device, and the `devices` command.

use std::io::Write;

use anyhow::{Context, Result};
use clap::ValueEnum;
use gpunorm::{AutoNorm, CpuNorm, GpuNorm, Strategy, Tuning, wgpu};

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

#[derive(clap::Args)]
pub struct DeviceOptions {
    /// Where to run
    #[arg(long, default_value = "auto")]
    pub device: DeviceName,
    /// How the GPU dispatches the stages [default: auto]
    #[arg(long)]
    strategy: Option<StrategyName>,
    /// Hold the GPU to these limits and their features
    #[arg(long, default_value = "adapter")]
    limits: LimitsName,
    /// On a software adapter, run the kernels that a hardware GPU would get
    #[arg(long)]
    hardware_kernels: bool,
}

impl DeviceOptions {
    pub fn strategy(&self) -> Option<Strategy> {
        self.strategy.map(|name| match name {
            StrategyName::Auto => Strategy::Auto,
            StrategyName::Split => Strategy::Split,
            StrategyName::Fused => Strategy::Fused,
            StrategyName::Cooperative => Strategy::Cooperative,
        })
    }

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

    pub fn open_gpu(&self, adapter: &wgpu::Adapter) -> Result<GpuNorm> {
        let (features, required_limits) = match self.limits {
            LimitsName::Adapter => (GpuNorm::useful_features(adapter), adapter.limits()),
            LimitsName::Webgpu => (wgpu::Features::empty(), wgpu::Limits::defaults()),
            LimitsName::Downlevel => (wgpu::Features::empty(), wgpu::Limits::downlevel_defaults()),
        };
        let required_features = features | (adapter.features() & wgpu::Features::TIMESTAMP_QUERY);
        let required_limits = required_limits.or_worse_values_from(&adapter.limits());
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("gpunorm"),
            required_features,
            required_limits,
            ..Default::default()
        };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).context("--device")?;
        let gpu = GpuNorm::from_device(&device, &queue).context("--device")?;
        let mut target = gpu.target().clone();
        target.strategy = self.strategy().unwrap_or_default();
        if self.hardware_kernels && target.tuning == Tuning::SOFTWARE {
            target.tuning = Tuning::DISCRETE;
        }
        gpu.with_target(target).context("--device")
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
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    for adapter in pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all())) {
        let subgroups = if GpuNorm::useful_features(&adapter).is_empty() {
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
    drop(instance);
    let preferred = hardware_adapter().map_or("the same".into(), |adapter| adapter.get_info().name);
    writeln!(out, "auto  {} for run, and {preferred} for bench", AutoNorm::new())?;
    Ok(())
}
