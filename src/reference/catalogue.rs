//! Lists shader modules, so that tests can put them through a compiler.

use std::collections::HashSet;

use crate::{
    Activation, Aliasing, DType, Gradients, Layer, Operand, Param, Pass, Plan, Running, Shader,
    Strategy, Target, TensorDesc, Tuning,
};

/// Flags combine freely, so the shaders are too many to list. These show each kernel with every flag
/// that the planner sets for it, in either pass.
pub fn shader_catalogue() -> Vec<Shader> {
    let unpadded = Aliasing::default().unpadded(Operand::Input).unpadded(Operand::Output);
    let aliasings = [
        Aliasing::default(),
        Aliasing::in_place(),
        unpadded,
        Aliasing::default(),
        Aliasing::in_place(),
    ];
    let (mut seen, mut shaders) = (HashSet::new(), Vec::new());
    for (plan, aliasing) in plans().zip(aliasings.iter().cycle()) {
        for shader in plan.program(aliasing).into_iter().map(|dispatch| dispatch.shader) {
            let (flags, before) = (shader.flags(), seen.len());
            let kernel = (shader.entry_point(), flags.iter().any(|flag| flag == "backward"));
            seen.extend(flags.into_iter().map(|flag| (kernel, flag)));
            if seen.len() > before {
                shaders.push(shader);
            }
        }
    }
    shaders
}

fn layers() -> Vec<Layer> {
    use Activation::{Clamp, Gelu, GeluTanh, LeakyRelu, Relu, Silu};
    let array = Param::Buffer;
    let affine = |layer: Layer, dtype| layer.scale(array(dtype)).bias(array(dtype));
    let mut layers = vec![
        affine(Layer::instance(), DType::F32),
        affine(Layer::batch(array(DType::F32), array(DType::F16)), DType::BF16),
        affine(Layer::batch_training(), DType::F32).eps(1e-37).running(Running::default()),
        affine(Layer::group(2), DType::F16).lengths(crate::Lengths::Buffer),
        affine(Layer::layer(-1), DType::F16).residual(),
        affine(Layer::rms(-1), DType::F32).bias(Param::BufferPerSample(DType::F32)),
        affine(Layer::rms(-1), DType::F16).scale_offset(1.0).addend().sum().addend_gradients(),
        affine(Layer::l2_over([1]), DType::F32).accumulate_gradients(),
        affine(Layer::group(2), DType::F32).broadcast_addend(array(DType::F16)).addend_gradients(),
    ];
    let activations = [Relu, LeakyRelu(0.1), Clamp(0.0, 6.0), Silu, Gelu, GeluTanh];
    layers
        .extend(activations.map(|activation| layers[0].clone().residual().activation(activation)));
    layers
}

fn tensors() -> impl Iterator<Item = TensorDesc> {
    let shapes = [[2, 8, 64], [2, 3, 4], [2, 6, 49], [2, 4, 2001], [2, 2, 50_001], [2, 2, 1 << 19]];
    let types = [DType::F32, DType::F16, DType::BF16];
    types.into_iter().flat_map(move |dtype| {
        shapes.into_iter().flat_map(move |[n, c, len]| {
            let planar = TensorDesc::nchw(dtype, [n, c, len]);
            let strided = planar.clone().strides(1, [c * len * 3, len * 3, 2]);
            [planar, TensorDesc::nhwc(dtype, [n, len, c]), strided]
        })
    })
}

fn targets() -> impl Iterator<Item = Target> {
    let small = wgpu::Limits {
        max_storage_buffer_binding_size: 1 << 20,
        ..wgpu::Limits::downlevel_defaults()
    };
    [
        Target { strategy: Strategy::Cooperative, ..Target::default() },
        Target { strategy: Strategy::Split, ..Target::default() },
        Target { tuning: Tuning::SOFTWARE, ..Target::default() },
        Target { limits: small, tuning: Tuning::MOBILE, ..Target::default() },
        Target { strategy: Strategy::Cooperative, subgroup_size: 32, ..Target::default() },
    ]
    .into_iter()
}

fn plans() -> impl Iterator<Item = Plan> {
    let cases = targets().flat_map(|target| tensors().map(move |tensor| (target.clone(), tensor)));
    let of_tensors = cases.flat_map(|(target, tensor)| {
        let plans = layers().into_iter().flat_map(|layer| {
            let gradients = Gradients { residual: layer.residual, ..Gradients::INPUT_SCALE_BIAS };
            let passes = [Pass::Forward, Pass::ForwardWithStatistics, Pass::Backward(gradients)];
            passes.map(|pass| Plan::new(&layer, &tensor, pass, &target).ok())
        });
        plans.flatten().collect::<Vec<_>>()
    });
    of_tensors.chain(of_pictures())
}

fn of_pictures() -> impl Iterator<Item = Plan> {
    use wgpu::TextureFormat::{Bgra8Unorm, R8Unorm, Rgba8UnormSrgb, Rgba16Float};
    let (target, planar) = (Target::default(), TensorDesc::nchw(DType::F16, [1, 3, 480, 640]));
    let tensors = [
        TensorDesc::texture(Rgba8UnormSrgb, 640, 480),
        TensorDesc::pixels(Bgra8Unorm, 640, 480),
        TensorDesc::pixels(R8Unorm, 640, 480),
        planar.clone().input_pixels(Rgba16Float),
        planar.output_pixels(Rgba16Float),
    ];
    let blends = [None, Some(0.5)].map(|weight| Plan::blend(3, weight, &target.clone().into()));
    let plans = tensors
        .map(|tensor| Plan::new(&Layer::instance().style(), &tensor, Pass::Forward, &target));
    plans.into_iter().chain(blends).map(|plan| plan.expect("these are valid"))
}
