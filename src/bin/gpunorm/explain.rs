//! The `explain` command.

use std::io::Write;

use anyhow::Result;
use gpunorm::{Dispatch, Operand, Plan, Strategy, wgpu};
use serde_json::json;

use crate::device::PlanningOptions;
use crate::options::blame;
use crate::workload::WorkloadOptions;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workload: WorkloadOptions,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Also print each dispatch's whole shader
    #[arg(long)]
    wgsl: bool,
    #[command(flatten)]
    planning: PlanningOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let (case, target) = (args.workload.case()?, args.planning.without_a_device()?);
    let plan = Plan::new(&case.layer_on_buffers(), &case.tensor(), case.last_pass(), &target);
    let plan = plan.map_err(|error| blame(error, "--shape"))?;
    let plan = if case.in_place { plan.in_place() } else { &plan };
    let program = plan.program(&case.aliasing());
    let wgsl = |dispatch: &Dispatch| args.wgsl.then(|| dispatch.shader.wgsl(wgpu::Backend::Vulkan));

    let mut out = std::io::stdout().lock();
    if args.json {
        let steps = program.iter().map(|dispatch| to_json(dispatch, wgsl(dispatch)));
        let whole = json!({
            "strategy": plan.strategy().to_string(),
            "choice": target.choice().to_string(),
            "dispatches": plan.dispatches(),
            "bytes_moved": plan.bytes_moved(),
            "scratch_bytes": plan.scratch_size(),
            "program": steps.collect::<Vec<_>>(),
        });
        return Ok(writeln!(out, "{whole}")?);
    }

    let tensors = plan.bytes_moved() as f64 / (case.elements() * case.dtype.size()).max(1) as f64;
    let fell_back = ![Strategy::Auto, plan.strategy()].contains(&target.strategy);
    writeln!(out, "{case}, planned as {}", target.choice())?;
    writeln!(
        out,
        "strategy:   {}{}",
        plan.strategy(),
        if fell_back { " (not the one asked for)" } else { "" }
    )?;
    writeln!(out, "dispatches: {}", plan.dispatches())?;
    writeln!(
        out,
        "moved:      {} bytes of the tensors, or {tensors:.2} times the input",
        plan.bytes_moved()
    )?;
    let mut bindings = program.iter().flat_map(|dispatch| &dispatch.bindings);
    let has_scratch = bindings.any(|binding| binding.operand == Operand::Scratch);
    writeln!(out, "scratch:    {} bytes", if has_scratch { plan.scratch_size() } else { 0 })?;
    for (dispatch, number) in program.iter().zip(1..) {
        let Dispatch { shader, grid: [x, y, _], bytes_moved, .. } = dispatch;
        let (name, size) = (shader.entry_point(), shader.workgroup_size());
        writeln!(
            out,
            "\n{number}. {name}: {x} × {y} workgroups of {size}, moving {bytes_moved} bytes of the tensors"
        )?;
        for binding in &dispatch.bindings {
            let (operand, access) =
                (binding.operand, if binding.writable { "read_write" } else { "read" });
            let bytes = binding.offset..binding.offset + binding.size;
            writeln!(
                out,
                "   binding {:>2}  {operand:<13} {access:<10}  bytes {bytes:?}",
                binding.index
            )?;
        }
        if let Some(source) = wgsl(dispatch) {
            writeln!(out, "\n{}", source.trim_end())?;
        }
    }
    Ok(())
}

fn to_json(dispatch: &Dispatch, wgsl: Option<String>) -> serde_json::Value {
    let bindings = dispatch.bindings.iter().map(|binding| {
        json!({
            "index": binding.index,
            "operand": binding.operand.name(),
            "offset": binding.offset,
            "size": binding.size,
            "writable": binding.writable,
        })
    });
    let mut all = json!({
        "kernel": dispatch.shader.entry_point(),
        "flags": dispatch.shader.flags(),
        "workgroup_size": dispatch.shader.workgroup_size(),
        "grid": dispatch.grid,
        "bytes_moved": dispatch.bytes_moved,
        "uniform": bytemuck::pod_collect_to_vec::<u8, u32>(dispatch.uniform),
        "bindings": bindings.collect::<Vec<_>>(),
    });
    if let Some(source) = wgsl {
        all["wgsl"] = source.into();
    }
    all
}
