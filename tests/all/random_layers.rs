//! Random layers, options and devices against f64.

use gpunorm::{AutoNorm, DType, Error, GpuNorm, Layout, Pass, Strategy, Tuning};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Strategy as Draw;

use crate::draws::{any_case, any_gaps, draws};
use crate::support::{
    LAYOUTS, assert_right, assert_right_on_buffers, assert_right_when_placed, gpu, outcome,
    placed_outcome, retarget, with_binding,
};
use gpunorm::reference::Placements;
use gpunorm::reference::{Affine, Arrangement, Case, Kind, sampler};

#[derive(Clone, Copy, Debug)]
struct Device {
    strategy: Strategy,
    binding: u64,
    storage_buffers: u32,
    subgroups: bool,
    tuning: Tuning,
}

/// Small tensors then take the paths of large ones: several batches, and several workgroups to a set.
const CROWDED: Tuning = Tuning {
    workgroup: 64,
    largest_workgroup: 64,
    full_grid: 64,
    registers: 12,
    patience: 2,
    ..Tuning::DISCRETE
};

fn any_device() -> impl Draw<Value = Device> {
    use Strategy::{Auto, Cooperative, Fused, Split};
    (
        select(vec![Auto, Split, Fused, Fused, Cooperative]),
        select(vec![1 << 13, 1 << 15, 1 << 17, 1 << 27]),
        select(vec![4, 8]),
        any::<bool>(),
        select(vec![
            Tuning::DISCRETE,
            Tuning::INTEGRATED,
            Tuning::MOBILE,
            Tuning::SOFTWARE,
            CROWDED,
        ]),
    )
        .prop_map(|(strategy, binding, storage_buffers, subgroups, tuning)| Device {
            strategy,
            binding,
            storage_buffers,
            subgroups,
            tuning,
        })
}

impl Device {
    /// Bindings grow until the case's parameters fit one.
    fn open(self, case: &Case) -> GpuNorm {
        let gpu = retarget(&with_binding(gpu(), self.binding), |target| {
            (target.strategy, target.tuning) = (self.strategy, self.tuning);
            target.limits.max_storage_buffers_per_shader_stage = self.storage_buffers;
            target.subgroup_size = if self.subgroups { target.subgroup_size } else { 1 };
        });
        let pass = case
            .backward
            .filter(|wanted| wanted.input || wanted.scale || wanted.bias)
            .map(Pass::Backward);
        let layer = case.layer(&case.data());
        let too_large =
            |pass| matches!(gpu.plan(&layer, &case.tensor(), pass), Err(Error::TooLarge(_)));
        if self.binding < 1 << 27 && pass.into_iter().chain([Pass::Forward]).any(too_large) {
            return Self { binding: self.binding * 4, ..self }.open(case);
        }
        gpu
    }
}

proptest! {
    #![proptest_config(draws(60))]

    #[test]
    fn slices_match_f64(case in any_case(), gaps in any_gaps(), device in any_device()) {
        let data = case.data();
        assert_right(&case, &data, &placed_outcome(&case, &data, &Placements::new(&case, &gaps), &AutoNorm::Gpu(device.open(&case))));
    }

    #[test]
    fn buffers_match_f64_and_keep_their_guards(case in any_case(), gaps in any_gaps(), device in any_device(), how in any::<[bool; 4]>()) {
        let how = Arrangement { one_buffer: how[0], unpadded: true, parameters_in_buffers: how[1], lends_scratch: how[2], gradient_in_place: how[3] && gaps[0] == gaps[1] && case.output_dtype.is_none() };
        assert_right_when_placed(&device.open(&case), &case, &Placements::new(&case, &gaps), how);
    }
}

proptest! {
    #![proptest_config(draws(12))]

    #[test]
    fn cooperating_workgroups_match_f64(case in any_case(), len in 2000..9000usize, patience in 0..3usize) {
        let shape = vec![2, 3, len];
        let kind = if matches!(case.kind, Kind::Layer(_)) { Kind::Layer(-1) } else { Kind::Group(3) };
        let lengths = case.lengths && kind != Kind::Layer(-1);
        let case = Case { kind, shape, lengths, axes: Vec::new(), layout: Layout::Nchw, running: None, backward: None, ..case };
        let gpu = retarget(gpu(), |target| (target.strategy, target.tuning) = (Strategy::Cooperative, Tuning { patience, ..CROWDED }));
        let data = case.data();
        prop_assert_eq!(gpu.plan(&case.layer(&data), &case.tensor(), Pass::Forward).unwrap().strategy(), Strategy::Cooperative);
        assert_right(&case, &data, &outcome(&case, &data, &AutoNorm::Gpu(gpu)));
    }
}

/// Shapes that each reach one kernel, size class or special path.
#[test]
fn each_path_matches_f64() {
    use DType::{BF16, F16, F32};
    use Kind::{Batch, BatchTraining, Group, Instance, Layer, Rms};
    use Layout::{Nchw, Nhwc};
    use Strategy::{Auto, Cooperative, Fused, Split};
    let table: [(Case, Strategy, Strategy); 22] = [
        (
            Case { scale: Affine::PerSample, ..Case::new(Layer(-1), F16, Nchw, &[3, 5, 2001]) },
            Split,
            Split,
        ),
        (Case::new(Instance, F32, Nchw, &[1, 3, 32_000]), Fused, Fused),
        (Case::new(Instance, F16, Nchw, &[3, 3, 5001]), Fused, Fused),
        (Case::new(Instance, F16, Nchw, &[1, 11, 9999]), Auto, Fused),
        (Case::new(Instance, F32, Nchw, &[1, 2, 40_000]), Fused, Split),
        (Case::new(Instance, F32, Nchw, &[1, 3, 40_001]), Cooperative, Cooperative),
        (Case::new(Instance, F32, Nhwc, &[2, 8, 1500]), Fused, Fused),
        (Case::new(Instance, F16, Nhwc, &[2, 3, 9001]), Fused, Split),
        (Case::new(Group(4), BF16, Nhwc, &[2, 40, 99]).with_backward(), Fused, Fused),
        (Case::new(Layer(-1), F16, Nchw, &[1001, 4]), Auto, Fused),
        (Case::new(Layer(-1), F32, Nchw, &[3000, 64]).with_backward(), Auto, Fused),
        (Case::new(Rms(-1), F32, Nchw, &[2, 300_001]), Auto, Split),
        (Case::new(Batch, F16, Nchw, &[9, 33, 7, 7]), Auto, Split),
        (Case::new(BatchTraining, F32, Nchw, &[300, 64]), Fused, Fused),
        (Case::new(Instance, F32, Nchw, &[2, 40_000, 3]), Split, Split),
        (
            Case {
                scale: Affine::Scalar(2.0),
                bias: Affine::Scalar(0.5),
                ..Case::new(Instance, BF16, Nchw, &[2, 32, 2])
            },
            Split,
            Split,
        ),
        (Case::new(Rms(-1), BF16, Nchw, &[9001, 5]).with_backward(), Auto, Fused),
        (Case::new(Layer(-1), F32, Nchw, &[70_001, 3]).with_backward(), Auto, Fused),
        (Case::new(Rms(-1), BF16, Nchw, &[3, 70_001]).with_backward(), Auto, Split),
        (Case::new(Instance, F16, Nhwc, &[9001, 2, 2]).with_backward(), Auto, Fused),
        (Case::new(Instance, F16, Nhwc, &[999, 3, 5]), Auto, Fused),
        (Case::new(Instance, BF16, Nhwc, &[1, 32, 4096]), Fused, Fused),
    ];
    for (case, asked, runs) in table {
        let (gpu, data) = (gpu().with_strategy(asked), case.data());
        let pass = case.backward.map_or(Pass::Forward, Pass::Backward);
        assert_eq!(
            gpu.plan(&case.layer(&data), &case.tensor(), pass).unwrap().strategy(),
            runs,
            "{case}"
        );
        assert_right_on_buffers(
            &gpu,
            &case,
            Arrangement { one_buffer: true, ..Arrangement::default() },
        );
    }
}

#[test]
fn bits_are_the_same_on_every_run() {
    for (case, strategy) in sampler(3)
        .into_iter()
        .step_by(5)
        .zip([Strategy::Split, Strategy::Fused].into_iter().cycle())
    {
        let (gpu, data) = (gpu().with_strategy(strategy), case.data());
        let run = |gpu: &GpuNorm| outcome(&case, &data, &AutoNorm::Gpu(gpu.clone()));
        for gpu in [retarget(&gpu, |target| target.subgroup_size = 1), gpu] {
            let first = run(&gpu);
            assert_right(&case, &data, &first);
            assert!(first == run(&gpu), "{case}");
        }
    }
}

#[test]
fn empty_tensors_succeed_with_empty_statistics_and_zero_gradients() {
    for layout in LAYOUTS {
        for shape in [[0, 4, 3], [2, 4, 0], [2, 0, 3]] {
            for kind in
                [Kind::Instance, Kind::Batch, Kind::BatchTraining, Kind::Group(1), Kind::Layer(-1)]
            {
                let case = Case::new(kind, DType::F16, layout, &shape).with_backward();
                crate::support::assert_right_everywhere(&case, &case.data());
            }
        }
    }
}

#[test]
fn tensors_and_planes_stream_in_many_pieces() {
    for layout in LAYOUTS {
        let case = Case {
            in_place: true,
            mean: 1e4,
            ..Case::new(Kind::Instance, DType::F32, layout, &[1, 2, 2_500_001])
        };
        let data = case.data();
        assert_right(&case, &data, &outcome(&case, &data, &AutoNorm::Gpu(gpu().clone())));
    }
}

#[test]
fn one_invocation_takes_odd_columns_in_turn() {
    let norm = AutoNorm::Gpu(retarget(gpu(), |target| target.tuning = Tuning::SOFTWARE));
    let case = Case::new(Kind::Instance, DType::F16, Layout::Nhwc, &[999, 3, 5]).with_backward();
    let data = case.data();
    assert_right(&case, &data, &outcome(&case, &data, &norm));
}
