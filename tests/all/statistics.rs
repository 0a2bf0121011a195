//! Statistics as a value: computed alone, read back, merged and given back.

use gpunorm::{Buffers, DType, Error, Layer, Layout, Moments, Pass, Slices, TensorDesc};

use crate::support::{assert_partly_right, back_ends, buffer, gpu, read, submit};
use gpunorm::reference::{Case, Kind, Outcome};

#[test]
fn tiles_match_the_whole_image() {
    let (height, width) = (60, 90);
    let case = Case {
        mean: 1e4,
        ..Case::new(Kind::Instance, DType::F32, Layout::Nhwc, &[1, 3, height, width])
    };
    let data = case.data();
    let layer = case.layer(&data);
    let tiles =
        [(0, 0, 25, 40), (0, 40, 25, 50), (25, 0, 35, 90)].map(|(top, left, rows, columns)| {
            TensorDesc::nhwc(DType::F32, [1, rows, columns, 3])
                .strides((top * width + left) * 3, [height * width * 3, width * 3, 3, 1])
        });
    for norm in back_ends() {
        let mut statistics = vec![Moments::default(); 3];
        for tile in &tiles {
            let mut own = [Moments::default(); 3];
            norm.run_blocking(
                &layer,
                tile,
                Pass::Statistics,
                Slices::new(&data.input).statistics_out(&mut own),
            )
            .unwrap();
            statistics.iter_mut().zip(own).for_each(|(all, own)| *all = all.merge(own).unwrap());
        }
        let mut output = data.input.clone();
        for tile in &tiles {
            norm.run_blocking(
                &layer,
                tile,
                Pass::Normalize,
                Slices::in_place(&mut output).statistics(&statistics),
            )
            .unwrap();
        }
        assert_partly_right(
            &case,
            &data,
            &Outcome { output, statistics, ..Outcome::default() },
            &["output", "statistics"],
        );
    }
}

#[test]
fn each_half_of_a_split_runs_alone_on_buffers() {
    let case = Case::new(Kind::Instance, DType::F32, Layout::Nchw, &[2, 3, 9000]);
    let (gpu, data) = (gpu(), case.data());
    let (tensor, saved) =
        (buffer(gpu, bytemuck::cast_slice(&data.input)), buffer(gpu, &[0xff; 6 * 16]));
    let run = |pass, buffers: Buffers| {
        let plan = gpu.plan(&case.layer(&data), &case.tensor(), pass).unwrap();
        submit(gpu, &[gpu.bind(&plan, &buffers.statistics(&saved)).unwrap()]);
    };
    run(Pass::Statistics, Buffers::new(&tensor));
    let statistics = pollster::block_on(gpu.read_statistics(&saved, 6)).unwrap();
    assert_eq!(statistics, gpu.read_statistics_blocking(&saved, 6).unwrap());
    run(Pass::Normalize, Buffers::in_place(&tensor));
    assert_partly_right(
        &case,
        &data,
        &Outcome {
            output: DType::F32.widen(&read(gpu, &tensor)),
            statistics,
            ..Outcome::default()
        },
        &["output", "statistics"],
    );
}

#[test]
fn records_that_were_never_written_give_no_plausible_result() {
    let (layer, tensor) = (Layer::instance(), TensorDesc::nchw(DType::F32, [1, 1, 4]));
    let unwritten = [Moments::default()];
    for norm in back_ends() {
        let mut x = [1f32, 2.0, 3.0, 4.0];
        let mut run = |layer: &Layer| {
            norm.run_blocking(
                layer,
                &tensor,
                Pass::Normalize,
                Slices::in_place(&mut x).statistics(&unwritten),
            )
        };
        assert!(matches!(run(&layer), Err(Error::Unsupported { .. })));
        // With padding, as in a buffer, the host cannot tell.
        run(&layer.clone().lengths([3])).unwrap();
        assert!(x[..3].iter().all(|x| x.is_nan()) && x[3] == 0.0, "{x:?}");
    }
}

#[test]
fn a_count_that_overflows_is_an_error() {
    let half = Moments { count: 1 << 31, ..Moments::default() };
    assert!(matches!(half.merge(half), Err(Error::TooLarge(_))));
    let plane = TensorDesc::nchw(DType::F16, [1, 1, 1 << 32]);
    assert!(matches!(Layer::instance().validate(&plane), Err(Error::TooLarge(_))));
}

#[test]
fn millions_of_records_merge_without_drift() {
    let part =
        |index: u32| Moments { count: 3, pivot: 1e4 + (index % 2) as f32, offset: 0.0, m2: 0.3 };
    let whole = Moments::merge_all((0..3_000_000).map(part)).unwrap();
    assert_eq!(whole.count, 9_000_000);
    assert!(
        (whole.mean() - 10_000.5).abs() < 1e-6 && (whole.variance() - 0.35).abs() < 1e-7,
        "{whole:?}"
    );
}
