//! One batch norm, trained in shards that share their statistics and their gradient sums.

use std::ops::Range;

use gpunorm::{
    Activation, AutoNorm, Buffers, CpuNorm, DType, Error, GradientSums, Gradients, Layer, Layout,
    Moments, Pass, Running, Slices, TensorDesc,
};

use crate::support::{
    LAYOUTS, assert_right, back_ends, buffer, gpu, new_gpu, read, retarget, submit,
};
use gpunorm::reference::{Case, Kind, Outcome};

/// Runs a step on `shards` of the samples, which the devices take in turn.
fn train(case: &Case, shards: &[Range<usize>], devices: &[AutoNorm]) {
    let data = case.data();
    let (sample_len, channels) = (case.elements() / case.shape[0], data.scale.len());
    let each = || {
        shards.iter().zip(devices.iter().cycle()).map(|(samples, norm)| {
            let lengths = data.lengths.get(samples.clone()).unwrap_or_default().into();
            let layer = case.layer(&gpunorm::reference::Data { lengths, ..data.clone() });
            let tensor = TensorDesc::new(
                case.dtype,
                case.layout,
                [&[samples.len()], &case.shape[1..]].concat(),
            );
            let run = move |pass, slices: Slices<f32>| {
                norm.run_blocking(&layer, &tensor, pass, slices).unwrap()
            };
            (samples.start * sample_len..samples.end * sample_len, run)
        })
    };
    let mut result = Outcome {
        grad_scale: vec![0.0; channels],
        grad_bias: vec![0.0; channels],
        ..Outcome::blank(case, &data)
    };

    let mut statistics = vec![Moments::default(); channels];
    for (part, run) in each() {
        let mut own = vec![Moments::default(); channels];
        run(Pass::Statistics, Slices::new(&data.input[part]).statistics_out(&mut own));
        statistics.iter_mut().zip(own).for_each(|(all, own)| *all = all.merge(own).unwrap());
    }
    let (mut sums, mut running) = (vec![GradientSums::default(); channels], Vec::new());
    for (part, run) in each() {
        let given = || Slices::new(&data.input[part.clone()]).statistics(&statistics);
        let (mut mean, mut var) = (data.mean.clone(), data.var.clone());
        run(
            Pass::NormalizeWithRunning,
            given().output(&mut result.output[part.clone()]).running(&mut mean, &mut var),
        );
        running.push((mean, var));

        let (mut own, [mut scale, mut bias]) =
            (sums.clone(), [0; 2].map(|_| vec![f32::NAN; channels]));
        let slices =
            given().grad_output(&data.grad_output[part.clone()]).gradient_sums_out(&mut own);
        run(
            Pass::GradientSums(Gradients::SCALE_BIAS),
            slices.grad_scale(&mut scale).grad_bias(&mut bias),
        );
        for channel in 0..channels {
            sums[channel] = sums[channel].merge(own[channel]).unwrap();
            result.grad_scale[channel] += scale[channel];
            result.grad_bias[channel] += bias[channel];
        }
    }
    for (part, run) in each() {
        let slices =
            Slices::new(&data.input[part.clone()]).statistics(&statistics).gradient_sums(&sums);
        let slices = slices
            .grad_output(&data.grad_output[part.clone()])
            .grad_input(&mut result.grad_input[part]);
        run(Pass::BackwardWithSums(Gradients::INPUT), slices);
    }
    // Every shard, even an empty one, must end up with the batch's running statistics.
    for (running_mean, running_var) in running {
        assert_right(
            case,
            &data,
            &Outcome {
                statistics: statistics.clone(),
                running_mean,
                running_var,
                ..result.clone()
            },
        );
    }
}

#[test]
fn two_devices_train_as_one() {
    let downlevel =
        retarget(&new_gpu(), |target| target.limits.max_storage_buffers_per_shader_stage = 4);
    let devices =
        [AutoNorm::Gpu(gpu().clone()), AutoNorm::Gpu(downlevel), AutoNorm::Cpu(CpuNorm::new())];
    let shards = [0..1, 1..1, 1..5, 5..6, 6..9, 9..9, 9..9];
    for layout in LAYOUTS {
        let case = |shape: &[usize]| Case {
            mean: 1e4,
            ..Case::new(Kind::BatchTraining, DType::F32, layout, shape)
        };
        let padded = Case { lengths: true, activation: Activation::Silu, ..case(&[9, 5, 301]) };
        // Without spatial axes, the first shard has a single value for each channel.
        for case in [case(&[9, 6]), padded] {
            train(&case.clone().with_backward(), &shards, &devices[..2]);
            train(&case.with_backward(), &shards, &devices[2..]);
        }
    }
}

const X: [f32; 4] = [0.0, 1.0, 2.0, 7.0];
const DY: [f32; 4] = [1.0, 0.0, 1.0, 1.0];
const WHOLE: Moments = Moments { count: 4, pivot: 2.5, offset: 0.0, m2: 29.0 };

fn rows(count: usize) -> TensorDesc {
    TensorDesc::new(DType::F32, Layout::Nchw, [count, 1])
}

#[test]
fn slices_refuse_statistics_of_other_elements() {
    for norm in back_ends() {
        let (layer, mut dx) = (Layer::batch_training(), [9.0; 2]);
        let given = || Slices::new(&X[..2]).statistics(&[WHOLE]).grad_output(&DY[..2]);
        let plain = norm.run_blocking(
            &layer,
            &rows(2),
            Pass::Backward(Gradients::INPUT),
            given().grad_input(&mut dx),
        );
        assert_eq!(plain, Err(Error::CountMismatch { set: 0, statistics: 4, sums: 2 }));
        let unmerged = [GradientSums::new(2, 1.0, 0.0)];
        let slices = given().gradient_sums(&unmerged).grad_input(&mut dx);
        let halved =
            norm.run_blocking(&layer, &rows(2), Pass::BackwardWithSums(Gradients::INPUT), slices);
        assert_eq!((halved, dx), (plain, [9.0; 2]));
    }
}

#[test]
fn buffers_give_nan_for_those_and_the_gradient_for_merged_sums() {
    let (gpu, layer) = (gpu(), Layer::batch_training());
    let floats = |values: &[f32]| buffer(gpu, bytemuck::cast_slice(values));
    let (statistics, sums, dx) =
        (buffer(gpu, bytemuck::bytes_of(&WHOLE)), floats(&[0.0; 4]), floats(&[0.0; 2]));
    let run = |pass, part: Range<usize>, with: &dyn Fn(Buffers) -> Buffers| {
        let given = Buffers::new(&floats(&X[part.clone()]))
            .grad_output(&floats(&DY[part]))
            .statistics(&statistics);
        submit(gpu, &[gpu.bind(&gpu.plan(&layer, &rows(2), pass).unwrap(), &with(given)).unwrap()]);
        DType::F32.widen(&read(gpu, &dx))
    };
    assert!(
        run(Pass::Backward(Gradients::INPUT), 0..2, &|given| given.grad_input(&dx))
            .iter()
            .all(|dx| dx.is_nan())
    );

    let halves = [0..2, 2..4].map(|part| {
        run(Pass::GradientSums(Gradients::default()), part, &|given| given.gradient_sums(&sums));
        gpu.read_gradient_sums_blocking(&sums, 1).unwrap()[0]
    });
    gpu.queue().write_buffer(
        &sums,
        0,
        bytemuck::bytes_of(&GradientSums::merge_all(halves).unwrap()),
    );
    let dx = run(Pass::BackwardWithSums(Gradients::INPUT), 0..2, &|given| {
        given.gradient_sums(&sums).grad_input(&dx)
    });
    assert!((dx[0] - 0.1409).abs() < 1e-4 && (dx[1] + 0.2497).abs() < 1e-4, "{dx:?}");
}

#[test]
fn a_negative_running_variance_is_refused_or_gives_nan() {
    let layer = Layer::batch_training().running(Running::default());
    for norm in back_ends() {
        let (mut x, mut mean, mut var) = (X, [0.0], [-1e-9]);
        let result = norm.run_blocking(
            &layer,
            &rows(4),
            Pass::Forward,
            Slices::in_place(&mut x).running(&mut mean, &mut var),
        );
        assert_eq!((result, x), (Err(Error::NegativeVariance { channel: 0, var: -1e-9 }), X));
    }
    let [x, mean, var] =
        [&X[..], &[0.0], &[-0.1]].map(|values| buffer(gpu(), bytemuck::cast_slice(values)));
    let plan = gpu().plan(&layer, &rows(4), Pass::Forward).unwrap();
    submit(gpu(), &[gpu().bind(&plan, &Buffers::in_place(&x).running(&mean, &var)).unwrap()]);
    assert!(DType::F32.widen(&read(gpu(), &var))[0].is_nan());
}
