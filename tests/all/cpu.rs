//! The CPU back end, on each instruction set and number of threads.

use std::sync::LazyLock;

use gpunorm::{
    Activation, AutoNorm, CpuNorm, DType, Error, Layer, Layout, Operand, Param, Pass, Slices,
    TensorDesc, bf16,
};
use proptest::prelude::*;

use crate::draws::{any_case, any_gaps, draws};
use crate::support::{LAYOUTS, TYPES, assert_right, gpu, outcome, placed_outcome};
use gpunorm::reference::{Addend, Affine, Case, Kind, Placements, Reference};

static POOLS: LazyLock<[rayon::ThreadPool; 3]> = LazyLock::new(|| {
    [1, 2, 7].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap())
});

fn assert_right_on_any_threads(case: &Case, placements: &Placements) {
    let data = case.data();
    for cpu in CpuNorm::each_instruction_set() {
        let [one, two, seven] = POOLS.each_ref().map(|pool| {
            pool.install(|| placed_outcome(case, &data, placements, &AutoNorm::Cpu(cpu)))
        });
        let from_outside = placed_outcome(case, &data, placements, &AutoNorm::Cpu(cpu));
        assert_right(case, &data, &one);
        assert!(
            one == two && one == seven && one == from_outside,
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

/// Each arrangement of tiles, with several of them and a ragged last one.
#[test]
fn every_arrangement_matches_f64() {
    use Layout::{Nchw, Nhwc};
    let shapes: [(Kind, Layout, &[usize]); 12] = [
        (Kind::Layer(-1), Nchw, &[9001, 3]),
        (Kind::Layer(-1), Nchw, &[2050, 19]),
        (Kind::Rms(-1), Nchw, &[1100, 49]),
        (Kind::Layer(-1), Nchw, &[19, 9001]),
        (Kind::Instance, Nhwc, &[301, 3, 7, 7]),
        (Kind::Instance, Nhwc, &[3, 3, 30_011]),
        (Kind::Group(4), Nchw, &[700, 8, 3]),
        (Kind::Group(5), Nhwc, &[2, 1500, 61]),
        (Kind::BatchTraining, Nchw, &[37, 70, 7, 7]),
        (Kind::BatchTraining, Nchw, &[9, 13, 1001]),
        (Kind::BatchTraining, Nchw, &[3, 5000]),
        (Kind::Batch, Nchw, &[20_001, 5]),
    ];
    for (index, (kind, layout, shape)) in shapes.into_iter().enumerate() {
        let case = Case::new(kind, TYPES[index % 3], layout, shape).with_backward();
        assert_right_on_any_threads(&case, &Placements::new(&case, &Default::default()));
    }
}

/// Every term after the first is just too small to change it, unless they are added among themselves.
#[test]
fn small_terms_after_a_large_one_are_not_lost() {
    let norm = |kind, layout, shape: &[usize]| Case::new(kind, DType::F32, layout, shape);
    let cases = [
        norm(Kind::Instance, Layout::Nhwc, &[1, 2, 128, 128]),
        norm(Kind::Group(1), Layout::Nhwc, &[1, 1024, 64]),
        norm(Kind::BatchTraining, Layout::Nchw, &[7, 2, 5000]),
        Case { scale: Affine::Along(0b110), ..norm(Kind::Layer(-1), Layout::Nchw, &[8, 128, 256]) },
        Case {
            axes: vec![1],
            bias: Affine::Along(0),
            ..norm(Kind::Layer(1), Layout::Nchw, &[1, 128, 1024])
        },
        Case {
            addend: Addend::Broadcast(Affine::Along(0)),
            ..norm(Kind::Batch, Layout::Nhwc, &[1, 1024, 128])
        },
    ];
    for (case, small) in cases.iter().flat_map(|case| [6e-8, 9e-10].map(|small| (case, small))) {
        let case = case.clone().with_backward();
        let mut data = case.data();
        let large = if small > 1e-9 { *case.shape.last().unwrap() } else { 1 };
        for (index, (x, dy)) in data.input.iter_mut().zip(&mut data.grad_output).enumerate() {
            *x = if index == 0 { 32_847.637 } else { [-1.0, 1.0][index / 2 % 2] };
            *dy = if index < large { 1.0 } else { small };
        }
        for cpu in CpuNorm::each_instruction_set() {
            assert_right(&case, &data, &outcome(&case, &data, &AutoNorm::Cpu(cpu)));
        }
    }
}

#[test]
fn a_prepared_layer_gives_the_same_and_checks_its_slices() {
    let (cpu, tensor) = (CpuNorm::new(), TensorDesc::dense(DType::F32, [2, 3]));
    let (layer, x) = (Layer::layer(-1).scale([1.0, 2.0, 3.0]), [1f32, 5.0, 2.0, 0.0, 7.0, 9.0]);
    let (prepared, mut y) = (cpu.prepare(&layer, &tensor, Pass::Forward).unwrap(), [0.0; 6]);
    prepared.run(Slices::new(&x).output(&mut y)).unwrap();
    assert_eq!(y[..], cpu.normalize(&layer, &tensor, &x).unwrap());
    let short = prepared.run(Slices::new(&x).output(&mut y[..5]));
    assert_eq!(short, Err(Error::Length { operand: Operand::Output, expected: 6, actual: 5 }));
}

/// A thread remembers the passes that it has run.
#[test]
fn a_call_takes_nothing_from_a_similar_one_before_it() {
    let (cpu, tensor) = (CpuNorm::new(), TensorDesc::dense(DType::F32, [2, 2]));
    let shaped = |shape: [usize; 2]| Param::from([2.0, 3.0]).shape(shape);
    let layers = [
        Layer::layer(-1).scale([1.0, 2.0]),
        Layer::layer(-1).scale([3.0, 4.0]),
        Layer::layer(-1).scale([3.0, 4.0, 5.0]),
        Layer::layer(-1).scale([3.0, 4.0]).eps(1.0),
        Layer::layer(-1).scale([3.0, 4.0]).activation(Activation::Relu),
        Layer::layer(0).scale(2.0),
        Layer::layer(-1).scale(2.0),
        Layer::layer(-1).scale(5.0),
        Layer::rms(-1).scale(5.0),
        Layer::rms(-1).scale(shaped([2, 1])),
        Layer::rms(-1).scale(shaped([1, 2])),
        Layer::batch([0.0, 1.0], [1.0, 2.0]),
        Layer::batch([4.0, 1.0], [9.0, 2.0]),
        Layer::batch([4.0, 1.0], [9.0, -2.0]),
    ];
    let x = [1f32, 5.0, 2.0, -7.0];
    for layer in layers {
        let mut y = vec![0.0; 4];
        let prepared = cpu.prepare(&layer, &tensor, Pass::Forward);
        let alone = prepared.and_then(|own| own.run(Slices::new(&x).output(&mut y))).map(|()| y);
        assert_eq!(cpu.normalize(&layer, &tensor, &x), alone, "{layer:?}");
    }
}

#[test]
fn bf16_results_round_to_even_and_keep_any_nan() {
    let ends = [0x7fff_ffff, 0xffff_ffff, 0x7f80_0001, 0x7f7f_ffff, 0x7f80_0000, 0x0000_8001];
    let near_ties =
        (0..2).flat_map(|odd| [0x7fff, 0x8000, 0x8001].map(|low| 0x3f80_0000 + (odd << 16) + low));
    let x: Vec<_> = ends.into_iter().chain(near_ties).map(f32::from_bits).collect();
    let tensor = TensorDesc::dense(DType::F32, [1, x.len()]).with_dtype(Operand::Sum, DType::BF16);
    for cpu in CpuNorm::each_instruction_set() {
        let (mut y, mut sum) = (x.clone(), vec![bf16::ZERO; x.len()]);
        let slices = Slices::in_place(&mut y).sum(&mut sum);
        cpu.run(&Layer::rms(-1).sum(), &tensor, Pass::Forward, slices).unwrap();
        for (&x, sum) in x.iter().zip(sum) {
            assert!(
                if x.is_nan() { sum.is_nan() } else { sum == bf16::from_f32(x) },
                "{x} gave {sum}"
            );
        }
    }
}

/// Large results bypass the cache, in whole rows or in the lines that rows do not share.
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
        Case {
            addend: Addend::Whole { dtype: DType::F32, writes_sum: true },
            ..Case::new(Kind::Rms(-1), DType::BF16, Layout::Nchw, &[41_000, 104])
        },
        Case::new(Kind::Group(4), DType::F32, Layout::Nhwc, &[5, 40, 21_001]).with_backward(),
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
        let step = |value: f32| match case.dtype_of(Operand::Output) {
            DType::U8 => 1.0,
            float => [f32::EPSILON, 2f32.powi(-10), 2f32.powi(-7)][float as usize] * value.abs().max(2f32.powi(-14)),
        };
        for cpu in CpuNorm::each_instruction_set() {
            for (index, (a, b)) in outcome(&case, &data, &AutoNorm::Cpu(cpu)).output.iter().zip(&on_gpu.output).enumerate() {
                let allowed = 1e-5 * reference.output(index).1 as f32 + step(*a);
                prop_assert!((a - b).abs() <= allowed, "{a} against {b}");
            }
        }
    }
}
