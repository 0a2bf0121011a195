//! Lists the shader modules, so that tests can put all of them through a compiler.

use super::job::port::{COUNT, GRADIENT, INPUT, RESIDUAL, RESULT, SECOND_RESULT};
use super::shader::{self, Bindings, HELD_CLASSES, Kernel, Stage};
use crate::DType;

/// One WGSL module. Its `override` constants all have defaults.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct ShaderVariant {
    pub(crate) kernel: Kernel,
    pub(crate) bindings: Bindings,
}

impl ShaderVariant {
    pub fn source(&self) -> String {
        shader::source(self.kernel, self.bindings)
    }

    pub fn entry_point(&self) -> &'static str {
        self.kernel.stage.entry_point()
    }

    pub fn uses_subgroups(&self) -> bool {
        self.kernel.subgroups
    }
}

/// Every kernel that the planner can pick. The ways of binding one differ only in declarations, so
/// each way is listed with one size class and workgroup size, not with all.
#[doc(hidden)]
pub fn shader_variants() -> Vec<ShaderVariant> {
    let mut variants = Vec::new();
    for kernel in kernels() {
        let ways = ways_to_bind(kernel);
        let is_plainest = kernel.workgroup == 256
            && kernel.held <= 8
            && (kernel.held == 4 || kernel.stage == Stage::Cooperative)
            && !kernel.subgroups
            && kernel.dtype != DType::BF16;
        let listed = ways.into_iter().take(if is_plainest { usize::MAX } else { 1 });
        variants.extend(listed.map(|bindings| ShaderVariant { kernel, bindings }));
    }
    variants
}

fn kernels() -> Vec<Kernel> {
    use Stage::*;
    let stages = [
        Gather,
        ReduceRows,
        ReduceColumns,
        Merge,
        Normalize,
        Seams,
        CopyGradient,
        FusedRows,
        FusedColumns,
        ClearMailbox,
        Cooperative,
        Publish,
    ];
    let mut kernels = Vec::new();
    for stage in stages {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for held in HELD_CLASSES.map(|held| held as u32) {
                for flags in 0..16 {
                    let [backward, by_words, subgroups, small] =
                        [1, 2, 4, 8].map(|bit| flags & bit != 0);
                    let workgroup = if small { 64 } else { 256 };
                    kernels.push(Kernel {
                        stage,
                        dtype,
                        backward,
                        by_words,
                        subgroups,
                        workgroup,
                        held,
                    });
                }
            }
        }
    }
    kernels.retain(|kernel| {
        let Kernel { stage, dtype, backward, by_words, subgroups, held, .. } = *kernel;
        let untyped = dtype == DType::F32 && held == 4 && by_words == stage.is_transfer();
        match stage {
            Gather | Publish | ClearMailbox => untyped && !backward && !subgroups,
            Merge => untyped,
            ReduceRows | ReduceColumns => held == 4,
            Normalize | Seams => held == 4 && !subgroups,
            CopyGradient => held == 4 && !subgroups && backward,
            FusedRows | FusedColumns => !backward || held <= 16,
            Cooperative => !backward && matches!(held, 8 | 16),
        }
    });
    kernels
}

/// With every port, with the fewest, in place, and in one buffer.
fn ways_to_bind(kernel: Kernel) -> Vec<Bindings> {
    let reduces = matches!(kernel.stage, Stage::ReduceRows | Stage::ReduceColumns);
    let (all, fewest): (&[usize], &[usize]) = match kernel.stage {
        Stage::Gather => (&[0, 1, 2], &[0]),
        Stage::Publish => (&[RESULT, SECOND_RESULT], &[RESULT]),
        Stage::Merge | Stage::ClearMailbox => (&[], &[]),
        Stage::CopyGradient => (&[GRADIENT, RESULT], &[GRADIENT, SECOND_RESULT]),
        _ if reduces && kernel.backward => (&[INPUT, RESIDUAL, GRADIENT], &[INPUT, GRADIENT]),
        _ if reduces => (&[INPUT], &[INPUT]),
        _ if kernel.backward => {
            (&[INPUT, RESIDUAL, GRADIENT, RESULT, SECOND_RESULT], &[INPUT, GRADIENT, RESULT])
        }
        _ => (&[INPUT, RESIDUAL, RESULT], &[INPUT, RESULT]),
    };
    let apart = |ports: &[usize]| Bindings {
        slots: std::array::from_fn(|port| ports.contains(&port).then_some(port as u8)),
        writable: std::array::from_fn(|port| port >= RESULT),
        table_writable: !matches!(
            kernel.stage,
            Stage::Publish | Stage::Normalize | Stage::Seams | Stage::CopyGradient
        ),
    };
    let mut ways = vec![
        apart(all),
        apart(fewest),
        Bindings { writable: [true; COUNT], table_writable: true, ..apart(all) },
    ];
    let source = if kernel.backward { GRADIENT } else { INPUT };
    if all.contains(&source) && all.contains(&RESULT) {
        let mut in_place = Bindings { table_writable: kernel.stage.uses_mailbox(), ..apart(all) };
        (in_place.slots[RESULT], in_place.writable[source]) = (Some(source as u8), true);
        ways.push(in_place);
    }
    ways.dedup();
    ways
}
