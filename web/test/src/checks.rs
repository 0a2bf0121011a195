//! Which layers the browser runs, and how.

use std::error::Error;

use gpunorm::{Activation, DType, GpuNorm, Layout, Pass, Strategy};

use crate::buffers;
use crate::case::{Case, Kind, Outcome, Reference, sampler};

pub struct Check {
    case: Case,
    strategy: Strategy,
    memory: Memory,
}

enum Memory {
    Slices,
    /// Input and output in one GPU buffer, with `gap` elements after each row of the last axis.
    OneBuffer {
        gap: usize,
    },
}

pub fn all() -> Vec<Check> {
    let mut checks = Vec::new();
    for case in sampler(3) {
        for strategy in [Strategy::Split, Strategy::Fused] {
            checks.push(Check { case: case.clone(), strategy, memory: Memory::Slices });
        }
    }
    // One workgroup cannot hold a plane of 200 KB.
    let large_planes = Case::new(Kind::Instance, DType::F32, Layout::Nchw, &[1, 2, 50_001]);
    // Calls on slices pack strided tensors on the host, so only buffers reach the strided kernels.
    let colours = Case::new(Kind::Instance, DType::F16, Layout::Nhwc, &[2, 3, 19, 23]);
    let groups = Case {
        activation: Activation::Silu,
        ..Case::new(Kind::Group(4), DType::F32, Layout::Nchw, &[2, 8, 15, 15])
    };
    checks.extend([
        Check { case: large_planes, strategy: Strategy::Cooperative, memory: Memory::Slices },
        Check { case: colours, strategy: Strategy::Auto, memory: Memory::OneBuffer { gap: 1 } },
        Check { case: groups, strategy: Strategy::Auto, memory: Memory::OneBuffer { gap: 0 } },
    ]);
    checks
}

impl Check {
    pub async fn run(&self, gpu: &GpuNorm) -> Result<(), Box<dyn Error>> {
        let (case, data, gpu) = (&self.case, self.case.data(), gpu.with_strategy(self.strategy));
        if self.strategy == Strategy::Cooperative {
            let planned = gpu.plan(&case.layer(&data), &case.tensor(), Pass::Forward)?.strategy();
            if planned != self.strategy {
                return Err(format!("the plan fell back to {planned}").into());
            }
        }
        let outcome = match self.memory {
            Memory::Slices => Outcome::of(case, &data, &gpu).await?,
            Memory::OneBuffer { gap } => buffers::forward(&gpu, case, &data, gap).await?,
        };
        let is_whole = matches!(self.memory, Memory::Slices);
        Reference::new(case, &data).verify_only(&outcome, |name| is_whole || name == "output")?;
        Ok(())
    }
}

impl std::fmt::Display for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let memory = match self.memory {
            Memory::Slices => "",
            Memory::OneBuffer { gap: 0 } => " in one buffer",
            Memory::OneBuffer { .. } => " strided in one buffer",
        };
        write!(f, "{} {}{memory}", self.strategy, self.case)
    }
}
