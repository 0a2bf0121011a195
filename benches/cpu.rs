//! The CPU back end beside a parallel copy, rten-vecmath and a scalar loop, on the same threads.

mod shared;

use std::cell::RefCell;

use gpunorm::reference::{Case, Data, Kind, Outcome, Reference, host_micros, parallel_copy};
use gpunorm::{CpuNorm, DType, Layout, Pass, Turns};
use rayon::prelude::*;
use rten_simd::SimdOp;
use rten_vecmath::{Normalize, NormalizeOptions, Sum, SumSquareSub};

fn main() {
    println!(
        "on {} with {} threads; µs per call, and time over gpunorm's",
        CpuNorm::new().instruction_set(),
        rayon::current_num_threads()
    );
    println!(
        "{:<26} {:>9} {:>9} {:>7} {:>6} {:>7}",
        "workload", "gpunorm", "copy", "copies", "rten", "scalar"
    );
    for (name, case) in
        shared::instance_and_batch_workloads().filter(|(name, _)| shared::is_selected(name))
    {
        let micros = measure(&case);
        let ratio = |index: usize| {
            micros.get(index).map_or(String::new(), |other| format!("{:.2}", other / micros[1]))
        };
        println!(
            "{name:<26} {:>9.1} {:>9.1} {:>7.2} {:>6} {:>7}",
            micros[1],
            micros[0],
            micros[1] / micros[0],
            ratio(2),
            ratio(3)
        );
    }
}

/// The copy, gpunorm and, for f32 with channels first, rten and the scalar loop.
fn measure(case: &Case) -> Vec<f64> {
    let data = &case.data();
    let (cpu, layer, tensor) = (CpuNorm::new(), case.layer(data), case.tensor());
    let (operands, aliasing) = (layer.operands(&tensor, Pass::Forward).unwrap(), case.aliasing());
    let arrays = &RefCell::new(Outcome::blank(case, data).into_arrays(case, data));
    let mut ours = || {
        cpu.run(&layer, &tensor, Pass::Forward, arrays.borrow_mut().slices(&operands, &aliasing))
            .unwrap()
    };
    ours();
    Reference::new(case, data).verify(&Outcome::from_arrays(case, &arrays.borrow())).unwrap();

    let mut copy = || arrays.borrow_mut().with_input_and_output(parallel_copy);
    let peers: [(Moments, Apply); 2] = [(rten_moments, rten_apply), (scalar_moments, scalar_apply)];
    let [mut rten, mut scalar] = peers.map(|peer| {
        move || {
            arrays
                .borrow_mut()
                .with_input_and_output(|input, output| by_plane(case, data, input, output, peer))
        }
    });
    let has_peers = case.dtype == DType::F32 && case.layout == Layout::Nchw;
    let mut contenders: [&mut dyn FnMut(); 4] = [&mut copy, &mut ours, &mut rten, &mut scalar];
    host_micros(Turns::rounds(15), &mut contenders[..if has_peers { 4 } else { 2 }])
}

/// A plane's mean and variance.
type Moments = fn(&[f32]) -> (f32, f32);
/// Writes `(x - mean) * gain + bias`.
type Apply = fn(&[f32], &mut [f32], [f32; 3]);

fn by_plane(
    case: &Case,
    data: &Data,
    input: &[u8],
    output: &mut [u8],
    (moments, apply): (Moments, Apply),
) {
    let (channels, plane) = (case.shape[1], case.shape[2..].iter().product());
    let planes = bytemuck::cast_slice(input)
        .par_chunks(plane)
        .zip(bytemuck::cast_slice_mut(output).par_chunks_mut(plane));
    // Like the copy and gpunorm, a small tensor stays on one thread.
    planes.enumerate().with_min_len((64 << 10) / plane + 1).for_each(|(index, (x, y))| {
        let channel = index % channels;
        let (mean, var) = if case.kind == Kind::Batch {
            (data.mean[channel], data.var[channel])
        } else {
            moments(x)
        };
        apply(x, y, [mean, data.scale[channel] / (var + case.eps).sqrt(), data.bias[channel]]);
    });
}

fn rten_moments(x: &[f32]) -> (f32, f32) {
    let mean = Sum::new(x).dispatch() / x.len() as f32;
    (mean, SumSquareSub::new(x, mean).dispatch() / x.len() as f32)
}

fn rten_apply(x: &[f32], y: &mut [f32], [mean, scale, bias]: [f32; 3]) {
    // SAFETY: the two types have one layout, and `Normalize` writes only initialized values.
    let y = unsafe { &mut *(std::ptr::from_mut(y) as *mut [std::mem::MaybeUninit<f32>]) };
    Normalize::new(
        x,
        y,
        NormalizeOptions { pre_scale_bias: mean, scale, bias, ..Default::default() },
    )
    .dispatch();
}

fn scalar_moments(x: &[f32]) -> (f32, f32) {
    let mean = x.iter().sum::<f32>() / x.len() as f32;
    (mean, x.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / x.len() as f32)
}

fn scalar_apply(x: &[f32], y: &mut [f32], [mean, gain, bias]: [f32; 3]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - mean) * gain + bias);
}
