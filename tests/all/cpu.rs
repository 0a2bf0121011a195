//! The CPU back end, on each instruction set and number of threads.

use std::sync::LazyLock;

use gpunorm::{Activation, AutoNorm, CpuNorm, DType, Layout};
use proptest::prelude::*;

use crate::draws::{any_case, any_gaps, draws};
use crate::support::{LAYOUTS, assert_right, gpu, outcome, placed_outcome};
use gpunorm::reference::Placements;
use gpunorm::reference::{Case, Kind, Reference};

static POOLS: LazyLock<[rayon::ThreadPool; 3]> = LazyLock::new(|| {
    [1, 2, 7].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap())
});

fn assert_right_on_any_threads(case: &Case, placements: &Placements) {
    let data = case.data();
    for cpu in CpuNorm::each_instruction_set() {
        let [one, two, seven] = POOLS.each_ref().map(|pool| {
            pool.install(|| placed_outcome(case, &data, placements, &AutoNorm::Cpu(cpu)))
        });
        assert_right(case, &data, &one);
        assert!(
            one == two && one == seven,
            "{} depends on the threads: {case:?}",
            cpu.instruction_set()
        );
    }
}

proptest! {
    #![proptest_config(draws(400))]

    #[test]
    fn random_layers_match_f64(case in any_case(), gaps in any_gaps()) {
        assert_right_on_any_threads(&case, &Placements::new(&case, &gaps));
    }
}

#[test]
fn work_shared_within_sets_matches_f64() {
    for layout in LAYOUTS {
        for kind in [Kind::Instance, Kind::BatchTraining, Kind::Group(1), Kind::Layer(1)] {
            let plain = Case::new(kind, DType::F32, layout, &[2, 3, 70_001]);
            let case = Case { mean: 1e4, lengths: !plain.shapes().are_normalized, ..plain }
                .with_backward();
            assert_right_on_any_threads(&case, &Placements::new(&case, &Default::default()));
        }
    }
}

/// Past 24 MiB, results bypass the cache, and neighbouring spans share the vector between them.
#[test]
fn streamed_outputs_match_f64() {
    let cases = [
        Case {
            activation: Activation::Relu,
            ..Case::new(Kind::Layer(-1), DType::F32, Layout::Nchw, &[6400, 1001])
        },
        Case {
            lengths: true,
            ..Case::new(Kind::Instance, DType::F32, Layout::Nchw, &[900, 11, 643])
        },
        Case {
            lengths: true,
            ..Case::new(Kind::Instance, DType::F16, Layout::Nhwc, &[700, 67, 271])
        },
    ];
    for case in cases {
        let data = case.data();
        let reference = Reference::new(&case, &data);
        for cpu in CpuNorm::each_instruction_set() {
            reference.verify(&outcome(&case, &data, &AutoNorm::Cpu(cpu))).unwrap();
        }
    }
}

proptest! {
    #![proptest_config(draws(12))]

    #[test]
    fn agrees_with_the_gpu(case in any_case()) {
        let data = case.data();
        let (reference, on_gpu) = (Reference::new(&case, &data), outcome(&case, &data, &AutoNorm::Gpu(gpu().clone())));
        let step = [f32::EPSILON, 2f32.powi(-10), 2f32.powi(-7)][case.dtype as usize];
        for cpu in CpuNorm::each_instruction_set() {
            for (index, (a, b)) in outcome(&case, &data, &AutoNorm::Cpu(cpu)).output.iter().zip(&on_gpu.output).enumerate() {
                let allowed = 1e-5 * reference.output(index).1 as f32 + step * a.abs().max(2f32.powi(-14));
                prop_assert!((a - b).abs() <= allowed, "{a} against {b}");
            }
        }
    }
}
