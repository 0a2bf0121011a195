//! Runs a case through plan, bind and record, with guard bytes around every array.

use gpunorm::{Buffers, DType, GpuNorm, Lengths, Param, Pass, Result, TensorDesc};

use crate::case::{Affine, Case, Data, Kind, Outcome, from_bytes, to_bytes};
use crate::support::{buffer, read, submit};

const GUARD: u8 = 0xa5;

#[derive(Clone, Copy, Debug, Default)]
pub struct Arrangement {
    /// All arrays are in one buffer. Otherwise each has its own, which ends with its last word.
    pub one_buffer: bool,
    /// Parameters are in buffers, not given from the host.
    pub parameters_in_buffers: bool,
    pub lends_scratch: bool,
    /// The input's gradient overwrites the output's, which needs both to have the same strides.
    pub gradient_in_place: bool,
}

/// Host images of the buffers. An array is a buffer's number and a range of its bytes.
#[derive(Default)]
struct Images(Vec<Vec<u8>>);
type Array = (usize, std::ops::Range<usize>);

impl Images {
    fn add(&mut self, bytes: &[u8], one_buffer: bool) -> Array {
        if self.0.is_empty() || !one_buffer {
            self.0.push(Vec::new());
        }
        let index = self.0.len() - 1;
        let image = &mut self.0[index];
        let start = (image.len() + 1).next_multiple_of(256);
        image.resize(start, GUARD);
        image.extend(bytes);
        image.resize((image.len() + if one_buffer { 16 } else { 0 }).next_multiple_of(4), GUARD);
        (index, start..start + bytes.len())
    }
}

/// Runs the forward pass and any backward pass in one submission, over what `blank` holds.
pub fn on_buffers(
    gpu: &GpuNorm,
    case: &Case,
    tensor: &TensorDesc,
    data: &Data,
    blank: Outcome,
    how: Arrangement,
) -> Result<Outcome> {
    let mut layer = case.layer(data);
    let in_buffer = |affine| how.parameters_in_buffers && !matches!(affine, Affine::Scalar(_));
    if how.parameters_in_buffers {
        let declare = |affine| match affine {
            Affine::Scalar(value) => Param::Scalar(value),
            Affine::PerChannel => Param::Buffer(DType::F32),
            Affine::PerSample => Param::BufferPerSample(DType::F32),
        };
        layer = case
            .options(case.kind.layer(Param::Buffer(DType::F32), Param::Buffer(DType::F32)), data);
        layer = layer.scale(declare(case.scale)).bias(declare(case.bias));
        layer = if case.lengths { layer.lengths(Lengths::Buffer) } else { layer };
    }
    let frozen = case.kind == Kind::Batch;
    let passes = [
        Some(if frozen { Pass::Forward } else { Pass::ForwardWithStatistics }),
        case.backward.map(Pass::Backward),
    ];
    let plans = passes
        .iter()
        .flatten()
        .map(|&pass| gpu.plan(&layer, tensor, pass))
        .collect::<Result<Vec<_>>>()?;

    let mut images = Images::default();
    let mut add = |bytes: &[u8]| images.add(bytes, how.one_buffer);
    let [input, residual, grad_output, output, grad_input, grad_residual] = [
        &data.input,
        &data.residual,
        &data.grad_output,
        &blank.output,
        &blank.grad_input,
        &blank.grad_residual,
    ]
    .map(|values| add(&to_bytes(case.dtype, values)));
    let [scale, bias, mean, var, grad_scale, grad_bias] =
        [&data.scale, &data.bias, &data.mean, &data.var, &blank.grad_scale, &blank.grad_bias]
            .map(|values| add(bytemuck::cast_slice(values)));
    let (lengths, statistics) =
        (add(bytemuck::cast_slice(&data.lengths)), add(bytemuck::cast_slice(&blank.statistics)));
    let scratch =
        add(&vec![0xff; plans.iter().map(|plan| plan.scratch_size() as usize).max().unwrap()]);
    let wanted = case.backward.unwrap_or_default();
    let grad_input =
        if how.gradient_in_place && wanted.input { grad_output.clone() } else { grad_input };
    let buffers: Vec<_> = images.0.iter().map(|image| buffer(gpu, image)).collect();

    let slice =
        |(index, bytes): &Array| buffers[*index].slice(bytes.start as u64..bytes.end as u64);
    let give =
        |given: Buffers,
         used: bool,
         with: fn(Buffers, gpunorm::BufferRange) -> Buffers,
         array: &Array| { if used { with(given, slice(array).into()) } else { given } };
    let source = if case.in_place { &output } else { &input };
    let mut common = Buffers::new(buffers[source.0].slice(source.1.start as u64..));
    common = give(common, case.residual, Buffers::residual, &residual);
    common = give(common, in_buffer(case.scale), Buffers::scale, &scale);
    common = give(common, in_buffer(case.bias), Buffers::bias, &bias);
    common = give(common, how.parameters_in_buffers && frozen, Buffers::mean, &mean);
    common = give(common, how.parameters_in_buffers && frozen, Buffers::var, &var);
    common = give(common, how.parameters_in_buffers && case.lengths, Buffers::lengths, &lengths);
    common = give(common, !frozen, Buffers::statistics, &statistics);
    common = give(common, how.lends_scratch, Buffers::scratch, &scratch);
    let mut forward = give(common.clone(), true, Buffers::output, &output);
    if case.running.is_some() {
        forward = forward.running(slice(&mean), slice(&var));
    }
    let mut backward = give(common, true, Buffers::grad_output, &grad_output);
    backward = give(backward, wanted.input, Buffers::grad_input, &grad_input);
    backward = give(backward, wanted.residual, Buffers::grad_residual, &grad_residual);
    backward = give(backward, wanted.scale, Buffers::grad_scale, &grad_scale);
    backward = give(backward, wanted.bias, Buffers::grad_bias, &grad_bias);
    submit(
        gpu,
        &plans
            .iter()
            .zip([forward, backward])
            .map(|(plan, given)| gpu.bind(plan, &given))
            .collect::<Result<Vec<_>>>()?,
    );

    // Taking each result out and putting the old bytes back must leave the buffers as they were.
    let mut after: Vec<_> = buffers.iter().map(|buffer| read(gpu, buffer)).collect();
    let mut take = |(index, bytes): &Array| {
        let written = after[*index][bytes.clone()].to_vec();
        after[*index][bytes.clone()].copy_from_slice(&images.0[*index][bytes.clone()]);
        written
    };
    take(&scratch);
    let [output, grad_input, grad_residual] =
        [&output, &grad_input, &grad_residual].map(|array| from_bytes(case.dtype, &take(array)));
    let [grad_scale, grad_bias] =
        [&grad_scale, &grad_bias].map(|array| from_bytes(DType::F32, &take(array)));
    let [running_mean, running_var] = [&mean, &var]
        .map(|array| case.running.map_or_else(Vec::new, |_| from_bytes(DType::F32, &take(array))));
    let statistics = bytemuck::pod_collect_to_vec(&take(&statistics));
    assert!(after == images.0, "an input or a guard was written: {case:?}");
    Ok(Outcome {
        output,
        statistics,
        running_mean,
        running_var,
        grad_input,
        grad_residual,
        grad_scale,
        grad_bias,
    })
}
