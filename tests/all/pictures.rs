//! Textures, pixels and bytes, and statistics that stay on the GPU.

use gpunorm::reference::{
    Addend, Affine, Case, Kind, Picture, Store, read_texture, texture_checks,
};
use gpunorm::wgpu::TextureFormat::{self, *};
use gpunorm::wgpu::{self, TextureUsages};
use gpunorm::{
    Activation, Aliasing, AutoNorm, Buffers, CpuNorm, DType, Error, GpuNorm, Layer, Layout,
    Moments, Operand, Pass, Plan, Slices, Target, TensorDesc, TextureRange, Tuning,
};
use pollster::block_on;

use crate::support::new_gpu;

fn passes(verdict: Result<f64, String>, picture: &Picture, case: &Case, place: &str) {
    verdict.unwrap_or_else(|fault| panic!("{place}: {fault}\n{picture:?}\n{case:?}"));
}

#[test]
fn every_format_is_read_and_written_as_a_texture() {
    let (gpu, adapter) = (new_gpu(), block_on(GpuNorm::find_adapter()).unwrap());
    let checks = texture_checks(|format| adapter.get_texture_format_features(format));
    for check in &checks {
        block_on(check.on_gpu(&gpu)).unwrap_or_else(|fault| panic!("{check}: {fault}"));
    }
    let written =
        checks.iter().filter(|check| check.to_string().contains("to Texture")).count() / 2;
    let is_gl = adapter.get_info().backend == wgpu::Backend::Gl;
    assert!(written >= if is_gl { 5 } else { 12 }, "{written} formats can be written");
}

fn random_picture(seed: u64, with_textures: bool) -> (Picture, Case) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let colours = [1, 2, 3, 3, 3][rng.usize(..5)];
    let mut store = |is_output: bool| {
        let formats =
            Store::formats().filter(|&format| Store::Pixels(format).colours() == Some(colours));
        let format = rng.choice(Vec::from_iter(formats)).unwrap();
        let is_writable =
            [Rgba8Unorm, Rgba8UnormSrgb, Rgba16Float, R32Float, Rgba32Float].contains(&format);
        match rng.u8(..4) {
            0 => Store::Tensor([DType::F32, DType::F16, DType::BF16, DType::U8][rng.usize(..4)]),
            1 | 2 if with_textures && (is_writable || !is_output) => Store::Texture(format),
            _ => Store::Pixels(format.remove_srgb_suffix()),
        }
    };
    let picture = Picture::new(store(false), store(true));
    let picture = Picture {
        gap: [0, 0, 1, 4][rng.usize(..4)],
        hidden: [0.0, 0.01, 0.6, 1.0][rng.usize(..4)],
        ..picture
    };
    let samples = if picture.has_texture() { 1 } else { rng.usize(1..4) };
    let [height, width] = [(); 2]
        .map(|()| [rng.usize(1..4), 4 * rng.usize(1..30), rng.usize(1..200)][rng.usize(..3)]);
    let kind = [Kind::Instance, Kind::Instance, Kind::Batch, Kind::BatchTraining, Kind::Group(1)]
        [rng.usize(..5)];
    let case = Case {
        seed,
        activation: [Activation::Identity, Activation::Identity, Activation::Silu][rng.usize(..3)],
        scale: [Affine::PerChannel, Affine::PerSample, Affine::Along(rng.u32(1..16))]
            [rng.usize(..3)],
        addend: if rng.u8(..6) == 0 { Addend::Broadcast(Affine::PerSample) } else { Addend::None },
        in_place: picture.input == picture.output && !picture.has_texture() && rng.bool(),
        ..picture.case(kind, [Layout::Nchw, Layout::Nhwc][rng.usize(..2)], [samples, height, width])
    };
    (picture, case)
}

fn seeds(usual: u32) -> std::ops::Range<u64> {
    0..u64::from(crate::draws::draws(usual).cases)
}

#[test]
fn random_pictures_match_f64_on_the_cpu() {
    for (picture, case) in seeds(400).map(|seed| random_picture(seed, false)) {
        for cpu in CpuNorm::each_instruction_set() {
            passes(
                block_on(picture.on_slices(&case, &AutoNorm::Cpu(cpu))),
                &picture,
                &case,
                &cpu.instruction_set(),
            );
        }
    }
}

#[test]
fn random_pictures_match_f64_on_the_gpu() {
    let gpu = new_gpu();
    for seed in seeds(36) {
        let (picture, case) = random_picture(seed, seed % 3 == 0);
        let mut target = gpu.target().clone();
        target.tuning = [Tuning::DISCRETE, Tuning::SOFTWARE][seed as usize % 2];
        if seed % 5 == 0 && !matches!(case.scale, Affine::Along(_)) {
            target.limits.max_storage_buffer_binding_size = 16 << 10;
            target.limits.max_storage_buffers_per_shader_stage = 4;
        }
        let (gpu, place) = (gpu.with_target(target).unwrap(), format!("seed {seed}"));
        let verdict = if seed % 3 == 1 {
            block_on(picture.on_slices(&case, &gpu))
        } else {
            block_on(picture.on_gpu(&case, &gpu))
        };
        passes(verdict, &picture, &case, &place);
    }
}

#[test]
fn a_large_cut_out_matches_f64() {
    let picture = Picture {
        hidden: 0.4,
        ..Picture::new(Store::Pixels(Rgba8Unorm), Store::Pixels(Bgra8Unorm))
    };
    let case = picture.case(Kind::Instance, Layout::Nhwc, [1, 1081, 1921]);
    passes(block_on(picture.on_gpu(&case, &new_gpu())), &picture, &case, "GPU");
    passes(
        block_on(picture.on_slices(&case, &AutoNorm::Cpu(CpuNorm::new()))),
        &picture,
        &case,
        "CPU",
    );
}

#[test]
fn bytes_round_to_nearest_and_saturate() {
    let x = [-1e30, -0.6, 0.49, 0.5, 1.5, 2.51, 254.5, 255.5, 1e30, f32::INFINITY, f32::NAN];
    let tensor = TensorDesc::nchw(DType::F32, [1, 1, x.len()]).output_dtype(DType::U8);
    for norm in [AutoNorm::Gpu(new_gpu()), AutoNorm::Cpu(CpuNorm::new())] {
        let mut y = [9u8; 11];
        let slices = Slices::new(&x).writes(Operand::Output, &mut y);
        norm.run_blocking(&Layer::batch(0.0, 1.0).eps(0.0), &tensor, Pass::Forward, slices)
            .unwrap();
        assert_eq!(y, [0, 0, 0, 0, 2, 3, 254, 255, 255, 255, 0], "{norm}");
    }
}

#[test]
fn what_lies_under_transparent_pixels_does_not_count() {
    let mut x = [f32::NAN, f32::INFINITY, 1e38, 0.0].repeat(5000);
    x[8000..8008].copy_from_slice(&[1.0, 2.0, 3.0, 1.0, 3.0, 6.0, 9.0, 0.01]);
    for norm in [AutoNorm::Gpu(new_gpu()), AutoNorm::Cpu(CpuNorm::new())] {
        let (tensor, mut colours) =
            (TensorDesc::pixels(Rgba32Float, 100, 50), [Moments::default(); 3]);
        norm.run_blocking(
            &Layer::instance(),
            &tensor,
            Pass::Statistics,
            Slices::new(&x).statistics_out(&mut colours),
        )
        .unwrap();
        let found = colours.map(|own| (own.count, own.mean(), own.variance()));
        assert_eq!(found, [(2, 2.0, 1.0), (2, 4.0, 4.0), (2, 6.0, 9.0)], "{norm}");
    }
}

#[test]
fn a_4k_frame_is_read_twice_and_written_once() {
    let frame = 3840 * 2160 * 4;
    for tuning in [Tuning::DISCRETE, Tuning::INTEGRATED, Tuning::MOBILE, Tuning::SOFTWARE] {
        let mut target = Target::default();
        target.tuning = tuning;
        for tensor in
            [TensorDesc::texture, TensorDesc::pixels].map(|new| new(Rgba8Unorm, 3840, 2160))
        {
            let model = TensorDesc::nchw(DType::F16, [1, 3, 2160, 3840]);
            let cases = [
                (Layer::instance(), &tensor, Pass::Forward, 3, 3.0),
                (Layer::instance().style(), &tensor, Pass::Normalize, 1, 2.0),
                (
                    Layer::batch([0.5; 3], [0.1; 3]),
                    &model.clone().input_texture(Rgba8Unorm),
                    Pass::Forward,
                    1,
                    2.5,
                ),
                (
                    Layer::batch([0.5; 3], [0.1; 3]),
                    &model.output_pixels(Rgba8Unorm),
                    Pass::Forward,
                    1,
                    2.5,
                ),
            ];
            for (layer, tensor, pass, dispatches, frames) in cases {
                let plan = Plan::new(&layer, tensor, pass, &target).unwrap();
                let moved: u64 =
                    plan.program(&Aliasing::default()).iter().map(|own| own.bytes_moved).sum();
                assert!(plan.dispatches() <= dispatches, "{tensor:?}: {}", plan.dispatches());
                assert!(
                    (frames..frames + 0.04).contains(&(moved as f64 / frame as f64)),
                    "{tensor:?}: {moved}"
                );
                assert!(plan.scratch_size() < frame / 50, "{tensor:?}: {}", plan.scratch_size());
            }
        }
    }
}

fn texture(
    gpu: &GpuNorm,
    format: TextureFormat,
    width: u32,
    usage: TextureUsages,
) -> wgpu::Texture {
    gpu.device().create_texture(&wgpu::TextureDescriptor {
        label: None,
        size: wgpu::Extent3d { width, height: 2, depth_or_array_layers: 1 },
        mip_level_count: 2,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format,
        usage,
        view_formats: &[],
    })
}

#[test]
fn only_the_given_mip_level_is_written() {
    let gpu = new_gpu();
    let usage = TextureUsages::COPY_SRC
        | TextureUsages::COPY_DST
        | TextureUsages::TEXTURE_BINDING
        | TextureUsages::STORAGE_BINDING;
    let [input, output] = [(); 2].map(|()| texture(&gpu, Rgba8Unorm, 5, usage));
    let (part, size) = (
        wgpu::TexelCopyTextureInfo { mip_level: 1, ..input.as_image_copy() },
        input.size().mip_level_size(1, input.dimension()),
    );
    gpu.queue().write_texture(part, &[10, 20, 90, 255, 50, 60, 30, 7], Default::default(), size);
    let layer = Layer::instance().scale(0.2).bias(0.4).eps(0.0);
    let plan = gpu.plan(&layer, &TensorDesc::texture(Rgba8Unorm, 2, 1), Pass::Forward).unwrap();
    let buffers =
        Buffers::new(TextureRange::new(&input, 1, 0)).output(TextureRange::new(&output, 1, 0));
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    gpu.bind(&plan, &buffers).unwrap().record(&mut encoder);
    gpu.queue().submit([encoder.finish()]);
    assert_eq!(
        block_on(read_texture(&gpu, &output, 1, 0)).unwrap(),
        [51, 51, 153, 255, 153, 153, 51, 7]
    );
    assert_eq!(block_on(read_texture(&gpu, &output, 0, 0)).unwrap(), [0; 40]);
}

#[test]
fn textures_that_cannot_work_are_refused_with_a_cure() {
    let gpu = new_gpu();
    let (reads, writes) = (TextureUsages::TEXTURE_BINDING, TextureUsages::STORAGE_BINDING);
    let plan = gpu
        .plan(&Layer::instance(), &TensorDesc::texture(Rgba8Unorm, 4, 2), Pass::Forward)
        .unwrap();
    let [input, output] = [(); 2].map(|()| texture(&gpu, Rgba8Unorm, 4, reads | writes));
    let buffer = gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: 256,
        usage: wgpu::BufferUsages::STORAGE,
        mapped_at_creation: false,
    });
    let refusal = |buffers: Buffers| gpu.bind(&plan, &buffers).unwrap_err();
    let from = |format, width, usage| {
        refusal(Buffers::new(&texture(&gpu, format, width, usage)).output(&output))
    };
    assert!(matches!(
        from(Rgba8UnormSrgb, 4, reads),
        Error::TextureFormat { operand: Operand::Input, .. }
    ));
    assert!(matches!(
        from(Rgba8Unorm, 5, reads),
        Error::TextureSize { described: [4, 2], actual: [5, 2], .. }
    ));
    assert!(matches!(
        from(Rgba8Unorm, 4, writes),
        Error::TextureUsage { operand: Operand::Input, .. }
    ));
    assert!(matches!(refusal(Buffers::new(&input)), Error::Missing(Operand::Output)));
    let said = [
        (Buffers::new(&input).output(&texture(&gpu, Rgba8Unorm, 4, reads)), "create it with that"),
        (Buffers::new(&input).output(&input), "write to another"),
        (
            Buffers::new(&input.create_view(&Default::default())).output(&output),
            "`TextureRange::new",
        ),
        (Buffers::new(&buffer).output(&output), "`TensorDesc::pixels`"),
        (
            Buffers::new(TextureRange::new(&input, 0, 1)).output(&output),
            "a layer that its texture lacks",
        ),
    ];
    for (buffers, cure) in said {
        let message = refusal(buffers).to_string();
        assert!(message.contains(cure), "{message}");
    }
    assert!(matches!(gpu.smooth_statistics(&buffer, &buffer, 3, 1.5), Err(Error::Momentum)));
    assert!(matches!(gpu.merge_statistics(&buffer, &buffer, 3), Err(Error::Overlap(..))));
}

#[test]
fn images_that_make_no_sense_are_refused() {
    let (instance, pixels) = (Layer::instance(), TensorDesc::pixels(Rgba8Unorm, 4, 2));
    let said = [
        (&instance, TensorDesc::texture(Rgb10a2Unorm, 4, 2), "convert it to"),
        (
            &instance,
            TensorDesc::nhwc(DType::F32, [1, 2, 4, 4]).input_texture(Rgba8Unorm),
            "alpha is not a channel",
        ),
        (
            &instance,
            TensorDesc::nhwc(DType::F32, [2, 2, 4, 3]).input_texture(Rgba8Unorm),
            "one image",
        ),
        (&instance, TensorDesc::pixels(Rgba8UnormSrgb, 4, 2), "without `Srgb`"),
        (&instance, pixels.clone().strides(1, [0, 16, 4, 1]), "multiples of 4"),
        (&Layer::rms(-1), pixels.clone(), "`DType::U8`"),
    ];
    for (layer, tensor, cure) in said {
        let message = layer.validate(&tensor).unwrap_err().to_string();
        assert!(message.contains(cure), "{message}");
    }
    let on_slices =
        |layer, tensor, len| CpuNorm::new().normalize(layer, tensor, &vec![0u8; len]).unwrap_err();
    assert!(matches!(on_slices(&instance, &pixels, 31), Error::Length { expected: 32, .. }));
    for (alpha, is_refused) in [(0, false), (1, true)] {
        let (mut rgba, empty) = ([9u8, 9, 9, 0].repeat(8), [Moments::default(); 3]);
        rgba[31] = alpha;
        let slices = Slices::in_place(&mut rgba).statistics(&empty);
        assert_eq!(
            CpuNorm::new().run(&instance, &pixels, Pass::Normalize, slices).is_err(),
            is_refused
        );
    }
    let texture = TensorDesc::texture(Rgba8Unorm, 4, 2);
    assert!(on_slices(&instance, &texture, 32).to_string().contains("`TensorDesc::pixels`"));
}
