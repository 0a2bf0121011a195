//! rten's kernels, composed as its operators compose them: a rayon task for each plane or row,
//! which sums, sums the centred squares, and normalizes.
//!
//! Its operators copy an input that they may not overwrite. This skips the copy, in rten's favour.

#[path = "../../protocol.rs"]
mod protocol;

use std::mem::MaybeUninit;

use protocol::{Case, EPS, Layer};
use rayon::prelude::*;
use rten_simd::SimdOp;
use rten_vecmath::{Normalize, NormalizeOptions, Silu, Sum, SumSquare, SumSquareSub};

const SERIAL_LEN: usize = 1 << 17;

struct Rten {
    case: Case,
    input: Vec<f32>,
    parameters: Vec<f32>,
    output: Vec<MaybeUninit<f32>>,
}

impl Rten {
    fn call(&mut self) {
        let Case { layer, shape, groups, silu, .. } = &self.case;
        let (channels, plane) = (shape[1], shape[2..].iter().product::<usize>());
        let [scale, bias, given_mean, given_var] =
            [0, 1, 2, 3].map(|row| &self.parameters[row * channels..][..channels]);
        let (by_rows, given, rms) =
            (layer == "layer" || layer == "rms", layer == "batch", layer == "rms");
        let planes = if layer == "group" { channels / groups } else { 1 };
        let run = if by_rows { channels } else { plane };

        let normalize = |(set, (input, output)): (usize, (&[f32], &mut [MaybeUninit<f32>]))| {
            let (first, count) = (set * planes % channels, input.len() as f32);
            let (mean, var) = if given {
                (given_mean[first], given_var[first])
            } else if rms {
                (0.0, SumSquare::new(input).dispatch() / count)
            } else {
                let mean = Sum::new(input).dispatch() / count;
                (mean, SumSquareSub::new(input, mean).dispatch() / count)
            };
            let rstd = (var + EPS as f32).sqrt().recip();
            for (channel, (from, to)) in
                (first..).zip(input.chunks(run).zip(output.chunks_mut(run)))
            {
                let options = NormalizeOptions {
                    pre_scale_bias: mean,
                    scale: if by_rows { rstd } else { rstd * scale[channel] },
                    bias: if by_rows { 0.0 } else { bias[channel] },
                    element_scale: by_rows.then_some(scale),
                    element_bias: (by_rows && !rms).then_some(bias),
                };
                let normalized = Normalize::new(from, to, options).dispatch();
                if *silu {
                    rten_simd::SimdUnaryOp::map_mut(&Silu {}, normalized);
                }
            }
        };
        let (input, output, len) = (&self.input, &mut self.output, planes * run);
        // Its operators would use the pool even here, which costs more than the work.
        if input.len() <= SERIAL_LEN {
            input.chunks(len).zip(output.chunks_mut(len)).enumerate().for_each(normalize);
        } else {
            input.par_chunks(len).zip(output.par_chunks_mut(len)).enumerate().for_each(normalize);
        }
    }
}

impl Layer for Rten {
    fn load(case: Case) -> Result<Self, &'static str> {
        if case.half || case.nhwc {
            return Err("its norms take only f32 in NCHW");
        }
        if case.layer == "batch-training" {
            return Err("it does not train");
        }
        let input: Vec<f32> = bytemuck::pod_collect_to_vec(&case.input);
        let parameters = bytemuck::pod_collect_to_vec(&case.parameters);
        Ok(Self { output: vec![MaybeUninit::new(0.0); input.len()], case, input, parameters })
    }

    fn describe(&self) -> String {
        format!("rten-vecmath 0.28 on {} threads", rayon::current_num_threads())
    }

    fn run(&mut self, calls: usize) {
        (0..calls).for_each(|_| self.call());
    }

    fn output(&self) -> Vec<u8> {
        // SAFETY: every element started as zero, and only numbers were written since.
        self.output.iter().flat_map(|value| unsafe { value.assume_init() }.to_ne_bytes()).collect()
    }
}

fn main() {
    protocol::serve::<Rten>();
}
