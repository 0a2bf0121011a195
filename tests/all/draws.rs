//! Draws random cases.

use gpunorm::{Activation, DType, Gradients, Running};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::Strategy as Draw;
use proptest::test_runner::{Config, RngSeed};

use crate::support::{LAYOUTS, TYPES};
use gpunorm::reference::{Addend, Affine, Case, Gaps, Kind, Spacing};

/// Seeded, so that every run draws the same cases. `GPUNORM_SOAK=N` draws N times as many others.
pub fn draws(cases: u32) -> Config {
    let soak = std::env::var("GPUNORM_SOAK").map_or(1, |times| times.parse().unwrap());
    Config {
        cases: cases * soak,
        rng_seed: RngSeed::Fixed(soak.into()),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    }
}

/// `[N, C, ...]`, with sizes on both sides of the vector widths, and a bounded number of elements.
fn any_shape() -> impl Draw<Value = Vec<usize>> {
    let channels = prop_oneof![1..=9usize, select(vec![12, 16, 24, 32, 40, 64, 65, 127, 320])];
    let axis = prop_oneof![1..=12usize, select(vec![16, 49, 64, 255, 256, 1023, 4100])];
    let shape = (1..=5usize, channels, prop::collection::vec(axis, 0..=3));
    shape
        .prop_map(|(samples, channels, rest)| [vec![samples, channels], rest].concat())
        .prop_filter("too large", |shape| shape.iter().product::<usize>() <= 150_000)
}

/// Any layer with any combination of options that has a meaning.
pub fn any_case() -> impl Draw<Value = Case> {
    prop_oneof![3 => any_plain_case(), 3 => any_block(), 1 => any_with_bytes()]
}

/// A forward pass that reads bytes, or writes them, or both.
fn any_with_bytes() -> impl Draw<Value = Case> {
    (any_block(), 0..3).prop_map(|(case, which)| {
        let dtype = if which == 0 { case.dtype } else { DType::U8 };
        let output_dtype = (which != 1).then_some(DType::U8).or(case.output_dtype);
        let (in_place, bias) = (case.in_place && which > 0, Affine::Scalar(99.0));
        Case {
            dtype,
            output_dtype,
            in_place,
            bias,
            scale_offset: 60.0,
            mean: 9.0,
            backward: None,
            ..case
        }
    })
}

/// A plain case with some of the options that a model's block adds.
fn any_block() -> impl Draw<Value = Case> {
    let (types, masks) = (prop::array::uniform2(select(&TYPES[..])), any::<[u32; 3]>());
    (any_plain_case(), any::<[bool; 8]>(), 0..4, types, masks).prop_map(
        |(mut case, has, addend, types, masks)| {
            let [l2, axes, output_dtype, scale, bias, offset, accumulates, writes_sum] = has;
            if let Kind::Layer(axis) | Kind::Rms(axis) = case.kind {
                let all = case.shapes().axes;
                let some = all.clone().take(1 + case.seed as usize / 7 % all.len());
                case.axes = some.filter(|_| axes).map(|axis| axis as isize).collect();
                case.kind = if l2 { Kind::L2(axis) } else { case.kind };
            }
            case.output_dtype = (output_dtype && !case.in_place).then_some(types[0]);
            case.scale = if scale { Affine::Along(masks[0]) } else { case.scale };
            case.bias = if bias { Affine::Along(masks[1]) } else { case.bias };
            case.addend = match addend {
                0 => Addend::None,
                1 => Addend::Broadcast(Affine::Along(masks[2])),
                _ => Addend::Whole { dtype: types[1], writes_sum },
            };
            Case { scale_offset: f32::from(offset), accumulates, ..case }
        },
    )
}

fn any_plain_case() -> impl Draw<Value = Case> {
    use Activation::{Clamp, Gelu, GeluTanh, Identity, LeakyRelu, Relu, Silu};
    let affine = || {
        select(vec![
            Affine::Scalar(-1.5),
            Affine::PerChannel,
            Affine::PerChannel,
            Affine::PerSample,
        ])
    };
    let activation = select(vec![
        Identity,
        Identity,
        Identity,
        Relu,
        LeakyRelu(0.2),
        Clamp(-0.5, 1.0),
        Silu,
        Gelu,
        GeluTanh,
    ]);
    let tensor = (any_shape(), select(&TYPES[..]), select(&LAYOUTS[..]));
    let options = (
        affine(),
        affine(),
        activation,
        prop::array::uniform4(prop::bool::weighted(0.35)),
        prop::array::uniform4(prop::bool::weighted(0.75)),
    );
    (0..6, tensor, options, any::<u64>()).prop_map(
        |(layer, (shape, dtype, layout), options, seed)| {
            let (scale, bias, activation, [residual, lengths, in_place, backward], wanted) =
                options;
            let pick = seed as usize;
            let divisors: Vec<_> = (1..=shape[1]).filter(|groups| shape[1] % groups == 0).collect();
            let axis = (pick % (2 * shape.len())) as isize - shape.len() as isize;
            let kind = match layer {
                0 => Kind::Batch,
                1 if shape.iter().product::<usize>() > shape[1] => Kind::BatchTraining,
                2 => Kind::Group(divisors[pick % divisors.len()]),
                3 => Kind::Layer(axis),
                4 => Kind::Rms(axis),
                _ => Kind::Instance,
            };
            let plain = Case::new(kind, dtype, layout, &shape);
            let case = Case {
                lengths: lengths && shape.len() > 2 && !plain.shapes().are_normalized,
                running: plain.running.map(|_| {
                    if pick.is_multiple_of(2) { Running::pytorch(0.3) } else { Running::onnx(0.9) }
                }),
                mean: if dtype == DType::F32 && pick.is_multiple_of(3) { 1e4 } else { 1.0 },
                scale,
                bias,
                activation,
                residual,
                in_place,
                seed,
                ..plain
            };
            if !backward {
                return case;
            }
            let case = case.with_backward();
            let some = |all: Gradients| Gradients {
                input: wanted[0],
                residual: all.residual & wanted[1],
                scale: all.scale & wanted[2],
                bias: all.bias & wanted[3],
            };
            Case { backward: case.backward.map(some), ..case }
        },
    )
}

pub fn any_gaps() -> impl Draw<Value = Gaps> {
    let gaps = prop::collection::vec(select(vec![0, 0, 0, 1, 3, 8]), 4);
    let strided = (select(vec![0, 0, 3, 8, 70]), gaps, select(vec![0, 0, 0, 1, 2, 3]))
        .prop_map(|(offset, gaps, moved_inside)| Spacing { offset, gaps, moved_inside });
    prop_oneof![Just(Gaps::default()), prop::array::uniform2(strided)]
}
