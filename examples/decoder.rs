//! A decoder's norm steps while it decodes, each in one dispatch.
//!
//! The residual stream is `f32` and the activations are `f16`. Attention and the MLP are left out.

use gpunorm::wgpu::{self, util::DeviceExt};
use gpunorm::{Buffers, DType, GpuNorm, Layer, Param, Pass, TensorDesc, f16};

const HEADS: usize = 8;
const HEAD: usize = 64;
const WIDTH: usize = HEADS * HEAD;
const PROMPT: usize = 12;

fn main() -> gpunorm::Result<()> {
    let gpu = GpuNorm::new()?;
    let upload = |contents: &[u8]| {
        let usage = wgpu::BufferUsages::STORAGE;
        gpu.device().create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage,
        })
    };
    let halves = |len: usize| {
        let values: Vec<_> = (0..len).map(|index| f16::from_f32((index as f32).sin())).collect();
        upload(bytemuck::cast_slice(&values))
    };
    let (hidden, qkv, weights) =
        (halves(PROMPT * WIDTH), halves(PROMPT * 3 * WIDTH), halves(WIDTH));
    let stream = upload(&[0; PROMPT * WIDTH * 4]);

    // stream += hidden, and then hidden = rms(stream) * (1 + w), as in Gemma.
    let weight = Param::Buffer(DType::F16);
    let add_norm = Layer::rms(-1).addend().sum().scale(weight.clone()).scale_offset(1.0).eps(1e-6);
    let tokens = |count| TensorDesc::dense(DType::F16, [count, WIDTH]).addend_dtype(DType::F32);
    let add_norm = gpu.prepare(gpu.plan(&add_norm, &tokens(1), Pass::Forward)?)?;

    // The keys are normalized where they lie between queries and values, with a scale for each head.
    let key_norm = Layer::rms(-1).scale(weight.shape([HEADS, HEAD]));
    let keys = |count| {
        TensorDesc::dense(DType::F16, [count, HEADS, HEAD]).strides(WIDTH, [3 * WIDTH, HEAD, 1])
    };
    let key_norm = gpu.prepare(gpu.plan(&key_norm, &keys(1), Pass::Forward)?)?;

    // The whole prompt, and then a token at a time.
    for count in [PROMPT, 1, 1, 1] {
        let steps = [
            (
                add_norm.replan(&tokens(count), Pass::Forward)?,
                Buffers::in_place(&hidden).addend(&stream).sum(&stream),
            ),
            (key_norm.replan(&keys(count), Pass::Forward)?, Buffers::in_place(&qkv)),
        ];
        let (mut encoder, mut dispatches) =
            (gpu.device().create_command_encoder(&Default::default()), 0);
        for (step, buffers) in steps {
            step.bind(&buffers.scale(&weights))?.record(&mut encoder);
            dispatches += step.plan().dispatches();
        }
        gpu.queue().submit([encoder.finish()]);
        println!("{count} tokens: 2 norm steps in {dispatches} dispatches");
    }
    Ok(())
}
