//! What plans move and dispatch on real workloads, counted without a device.

use gpunorm::{
    DType, Gradients, Layer, Layout, Param, Pass, Plan, Strategy, Target, TensorDesc, wgpu,
};

use gpunorm::reference::Kind;
use gpunorm::reference::workloads;

use crate::support::large_gpu;

fn plan(layer: &Layer, tensor: &TensorDesc, pass: Pass, strategy: Strategy) -> Plan {
    let mut target = large_gpu();
    target.strategy = strategy;
    Plan::new(layer, tensor, pass, &target).unwrap()
}

fn with_affine(layer: Layer, channels: usize) -> Layer {
    layer.scale(vec![1f32; channels]).bias(vec![0f32; channels])
}

#[test]
fn large_workloads_meet_their_counts() {
    for (name, case) in workloads(&[DType::F32, DType::F16]) {
        if !matches!(case.kind, Kind::Instance | Kind::Batch)
            || case.tensor().buffer_size() < 32_000_000
        {
            continue;
        }
        let (tensor, channels) = (case.tensor(), case.shapes().channels[0]);
        let layer = with_affine(case.kind.layer(&[], 0.0.into(), 1.0.into()), channels);
        let plane = case.elements() / case.shape[0] / channels;
        // Channels last, a workgroup holds at least one whole unit of each position.
        let fits_on_chip =
            plane * if case.layout == Layout::Nchw { case.dtype.size() } else { 16 } <= 128 << 10;
        for strategy in [Strategy::Auto, Strategy::Split, Strategy::Fused] {
            let plan = plan(&layer, &tensor, Pass::Forward, strategy);
            let fused = case.kind == Kind::Instance && fits_on_chip && strategy != Strategy::Split;
            assert_eq!(
                plan.strategy(),
                if fused { Strategy::Fused } else { Strategy::Split },
                "{name} {strategy}"
            );
            // A fused kernel may leave one vector of each plane to a second dispatch.
            let edges = if fused && plan.dispatches() == 2 {
                2 * 16 * (case.elements() / plane) as u64
            } else {
                0
            };
            assert_eq!(
                plan.bytes_moved(),
                edges
                    + tensor.buffer_size() * if fused || case.kind == Kind::Batch { 2 } else { 3 },
                "{name} {strategy}"
            );
            assert!(
                plan.dispatches()
                    <= if case.kind == Kind::Batch || (fused && strategy == Strategy::Fused) {
                        1
                    } else {
                        3
                    },
                "{name} {strategy}"
            );
            assert!(
                plan.scratch_size() * 50 < tensor.buffer_size(),
                "{name} {strategy}: {}",
                plan.scratch_size()
            );
        }
    }
}

#[test]
fn other_layers_and_backward_passes_move_the_least() {
    let backward = Pass::Backward(Gradients::INPUT_SCALE_BIAS);
    // Tensors moved forward and backward.
    let table: [(Layer, &[usize], u64, u64); 6] = [
        (with_affine(Layer::layer(-1), 768), &[32768, 768], 2, 3),
        (with_affine(Layer::rms(-1), 4096), &[8192, 4096], 2, 3),
        (with_affine(Layer::layer(-1), 8192), &[4096, 8192], 2, 3),
        (with_affine(Layer::instance(), 256), &[16, 256, 64, 64], 2, 3),
        (with_affine(Layer::group(32), 128), &[1, 128, 512, 512], 3, 5),
        (with_affine(Layer::batch_training(), 256), &[32, 256, 56, 56], 3, 5),
    ];
    for (layer, shape, forward_tensors, backward_tensors) in table {
        for tensor in [DType::F32, DType::F16].map(|dtype| TensorDesc::nchw(dtype, shape)) {
            let moved = |pass| {
                plan(&layer, &tensor, pass, Strategy::Auto).bytes_moved() / tensor.buffer_size()
            };
            assert_eq!(
                (moved(Pass::Forward), moved(backward)),
                (forward_tensors, backward_tensors),
                "{tensor:?}"
            );
        }
    }
}

#[test]
fn unwanted_gradients_cost_nothing() {
    let (tensor, layer) =
        (TensorDesc::nchw(DType::F32, [32, 256, 56, 56]), with_affine(Layer::batch(0.0, 1.0), 256));
    let cost = |wanted| {
        let plan = plan(&layer, &tensor, Pass::Backward(wanted), Strategy::Auto);
        (plan.dispatches(), plan.bytes_moved() / tensor.buffer_size())
    };
    assert_eq!(cost(Gradients::default()), (0, 0));
    assert_eq!(cost(Gradients::INPUT), (1, 3));
    assert_eq!(cost(Gradients { scale: true, ..Gradients::default() }), (2, 2));
}

/// The limits in the manual, with WebGPU's default of 128 MiB for a binding.
#[test]
fn the_documented_numbers_of_channels_are_planned() {
    let buffer = || Param::Buffer(DType::F32);
    let layers = [
        Layer::instance(),
        Layer::batch(buffer(), buffer()),
        Layer::batch_training(),
        Layer::group(1),
        Layer::layer(-1),
    ];
    for (limits, channels) in
        [(wgpu::Limits::defaults(), 2_000_001), (wgpu::Limits::downlevel_defaults(), 1_500_001)]
    {
        let mut target = Target::default();
        target.limits = limits;
        for layer in layers.clone().map(|layer| layer.scale(buffer()).bias(buffer())) {
            for (samples, len) in [(2, 1), (3, 40), (2, 3000), (500, 3)] {
                let last = TensorDesc::nhwc(DType::F32, [samples, len, channels]);
                for tensor in [TensorDesc::nchw(DType::F32, [samples, channels, len]), last] {
                    for pass in [Pass::Forward, Pass::Backward(Gradients::INPUT_SCALE_BIAS)] {
                        // Sets of 2^32 elements are past another limit.
                        let is_planned = Plan::new(&layer, &tensor, pass, &target).is_ok();
                        assert!(
                            is_planned || layer.validate(&tensor).is_err(),
                            "{layer:?} {tensor:?} {pass:?}"
                        );
                    }
                }
            }
        }
    }
}
