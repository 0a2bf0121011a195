//! What AMD's compiler makes of the kernels that `Auto` picks. Run it with `scripts/check-amd`.
//!
//! RADV prints its listings to standard error, so a child process compiles and this one reads.

use std::process::{Command, ExitCode};

use gpunorm::reference::{Case, workloads};
use gpunorm::{DType, GpuNorm, wgpu};

/// Trips to memory that a kernel may make one after another, rare paths included.
const MOST_TRIPS: usize = 6;
const MARK: &str = "compiling: ";

/// Shows that the checks can fail: each load waits for the last, and the array is in scratch memory.
const CONTROL: &str = "
@group(0) @binding(0) var<storage, read_write> links: array<u32>;
@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32) {
    var large: array<u32, 1024>;
    large[links[links[links[links[links[links[links[links[thread]]]]]]]]] = thread;
    links[thread] = large[thread];
}";

fn compile_all() -> gpunorm::Result<()> {
    let gpu = GpuNorm::new()?;
    eprintln!("{MARK}control");
    let source = wgpu::ShaderSource::Wgsl(CONTROL.into());
    _ = gpu.device().create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &gpu
            .device()
            .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    for (name, case) in workloads(&[DType::F32, DType::F16, DType::BF16]) {
        let forward = Case { saves_statistics: false, ..case.clone() };
        for (direction, case) in [("forward", forward), ("backward", case.with_backward())] {
            eprintln!("{MARK}{name} {direction}");
            // A new context has no pipelines, so every kernel of the plan is listed.
            let gpu = GpuNorm::from_device(gpu.device(), gpu.queue())?;
            gpu.warm_up(&gpu.plan(&case.layer_on_buffers(), &case.tensor(), case.last_pass())?)?;
        }
    }
    Ok(())
}

struct Kernel {
    spills: bool,
    trips: usize,
}

impl Kernel {
    /// Reads a listing and the statistics after it.
    fn read(text: &str) -> Self {
        let statistic = |name: &str| -> usize {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
            value
                .and_then(|value| value.parse().ok())
                .unwrap_or_else(|| panic!("RADV gave no {name}"))
        };
        let is_load = |line: &str| line.contains("buffer_load") && !line.contains("s_buffer_load");
        let listing = text.split("SHADER STATS").next().unwrap_or_default();
        let trips = listing.split("vmcnt(0)").filter(|part| part.lines().any(is_load)).count();
        Self { spills: statistic("Spilled VGPRs") + statistic("Scratch size") > 0, trips }
    }
}

fn main() -> anyhow::Result<ExitCode> {
    anyhow::ensure!(
        std::env::var_os("AMDGPU_GPU_ID").is_some(),
        "this needs AMD's driver: run scripts/check-amd"
    );
    if std::env::var_os("RADV_DEBUG").is_some() {
        compile_all()?;
        return Ok(ExitCode::SUCCESS);
    }
    let child = Command::new(std::env::current_exe()?)
        .env("RADV_DEBUG", "shaders,shaderstats,nocache")
        .output()?;
    let log = String::from_utf8_lossy(&child.stderr);
    anyhow::ensure!(child.status.success(), "{}", log.lines().last().unwrap_or_default());

    let (mut passed, mut failed) = (0, 0);
    for plan in log.split(MARK).skip(1) {
        let name = plan.lines().next().unwrap_or_default();
        let kernels: Vec<_> = plan.split("disasm:").skip(1).map(Kernel::read).collect();
        let spills = kernels.iter().any(|kernel| kernel.spills);
        let trips = kernels.iter().map(|kernel| kernel.trips).max().unwrap_or(0);
        let is_bad = name == "control";
        if !kernels.is_empty() && (spills, trips > MOST_TRIPS) == (is_bad, is_bad) {
            passed += 1;
        } else {
            failed += 1;
            println!(
                "FAIL {name}: {} kernels, spills: {spills}, {trips} trips to memory in a row",
                kernels.len()
            );
        }
    }
    println!("{passed} passed, {failed} failed");
    Ok(if passed > 1 && failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
