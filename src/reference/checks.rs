//! The runs that `gpunorm check` and the browser test make.

use super::records::blend_records;
use super::{
    Addend, Affine, Arrangement, BackEnd, Case, Gaps, Kind, Outcome, Picture, Placements,
    Reference, Spacing, Store, on_buffers,
};
use crate::{Activation, DType, GpuNorm, Layout, Strategy};

/// Every layer in each layout, in shapes that reach the different kernels. Each comes in `types` of
/// the three types.
pub fn sampler(types: usize) -> Vec<Case> {
    use Activation::{Clamp, Gelu, GeluTanh, Identity, LeakyRelu, Relu, Silu};
    let layers: [(Kind, &[usize], Activation); 8] = [
        (Kind::Instance, &[2, 16, 16, 16], Identity),
        (Kind::Instance, &[2, 3, 40_001], Gelu),
        (Kind::Batch, &[3, 65, 7, 7], Relu),
        (Kind::BatchTraining, &[4, 24, 9, 9], Clamp(0.0, 6.0)),
        (Kind::Group(4), &[2, 40, 12, 12], Silu),
        (Kind::Group(3), &[3, 6, 301], LeakyRelu(0.1)),
        (Kind::Layer(-1), &[37, 768], GeluTanh),
        (Kind::Rms(-1), &[5, 3, 1001], Identity),
    ];
    let mut cases = Vec::new();
    for (index, (kind, shape, activation)) in layers.into_iter().enumerate() {
        let layouts = if matches!(kind, Kind::Layer(_) | Kind::Rms(_)) { 1 } else { 2 };
        for (first, layout) in [Layout::Nchw, Layout::Nhwc].into_iter().enumerate().take(layouts) {
            for turn in (0..types).map(|turn| (index + first + turn) % 3) {
                let dtype = [DType::F32, DType::F16, DType::BF16][turn];
                let mean = if dtype == DType::F32 { 1e4 } else { 3.0 };
                let case = Case {
                    activation,
                    mean,
                    residual: index % 2 == 0,
                    ..Case::new(kind, dtype, layout, shape)
                };
                let case = if kind == Kind::Group(3) {
                    Case { lengths: true, scale: Affine::PerSample, ..case }
                } else {
                    case
                };
                cases.push(if (index + turn) % 3 == 0 { case.with_backward() } else { case });
            }
        }
    }
    cases.extend(blocks());
    cases
}

/// The options that real models' blocks add.
fn blocks() -> [Case; 3] {
    let planar = |kind, dtype, shape: &[usize]| Case::new(kind, dtype, Layout::Nchw, shape);
    let stream = Addend::Whole { dtype: DType::F32, writes_sum: true };
    let embedding = Addend::Broadcast(Affine::PerSample);
    [
        Case { addend: stream, scale_offset: 1.0, ..planar(Kind::Rms(-1), DType::BF16, &[6, 256]) },
        Case { axes: vec![1], accumulates: true, ..planar(Kind::L2(1), DType::F32, &[2, 24, 20]) },
        Case {
            addend: embedding,
            output_dtype: Some(DType::F16),
            ..planar(Kind::Group(2), DType::F32, &[2, 4, 64])
        },
    ]
    .map(Case::with_backward)
}

/// One case, and how to run it.
#[derive(Clone, Debug)]
pub struct Check {
    pub case: Case,
    /// What to change in the device's [`Choice`](crate::Choice).
    pub choice: String,
    /// Without one, it runs on host slices.
    arrangement: Option<Arrangement>,
    /// Elements left out after each step along the innermost axes.
    gaps: &'static [usize],
    /// The device is held to four storage buffers of 16 KiB, and no subgroups.
    is_confined: bool,
    subject: Subject,
}

#[derive(Clone, Copy, Debug)]
enum Subject {
    Tensors,
    Picture(Picture),
    /// Statistics are smoothed, or else merged. The case is not used.
    Records {
        smooths: bool,
    },
}

impl From<Case> for Check {
    fn from(case: Case) -> Self {
        Self {
            case,
            choice: "auto".into(),
            arrangement: None,
            gaps: &[],
            is_confined: false,
            subject: Subject::Tensors,
        }
    }
}

/// Small tensors then take the paths of large ones: several batches, and several workgroups to a set.
const CROWDED: &str =
    "discrete,workgroup=64,largest_workgroup=64,full_grid=64,registers=12,cooperative_slots=2";

/// The sampler with the device's own tuning, and then whatever it takes to reach the other kernels.
/// Unless `is_thorough`, each layer comes in one type and under one strategy.
pub fn checks(is_thorough: bool) -> Vec<Check> {
    let mut all = Vec::new();
    for (index, case) in sampler(if is_thorough { 3 } else { 1 }).into_iter().enumerate() {
        let own: &[_] = match (is_thorough, index % 3) {
            (true, _) => &[Strategy::Split, Strategy::Fused],
            (false, 0) => &[Strategy::Split],
            (false, _) => &[Strategy::Auto],
        };
        all.extend(own.iter().map(|own| Check { choice: own.to_string(), ..case.clone().into() }));
    }
    all.extend(rare_paths());
    all.extend(pictures());
    let any = Check::from(Case::new(Kind::Instance, DType::F32, Layout::Nchw, &[1, 1]));
    all.extend(
        [false, true].map(|smooths| Check { subject: Subject::Records { smooths }, ..any.clone() }),
    );
    all
}

/// Those that a back end with only slices can run.
pub fn slice_checks(is_thorough: bool) -> Vec<Check> {
    let of_tensors = sampler(if is_thorough { 3 } else { 1 }).into_iter().map(Check::from);
    let is_on_slices =
        |check: &Check| matches!(check.subject, Subject::Picture(own) if !own.has_texture());
    of_tensors.chain(pictures().filter(is_on_slices)).collect()
}

/// Each format as a texture, whole and as a later mip level and layer. One that the device cannot write
/// goes into a tensor instead.
pub fn texture_checks(
    features: impl Fn(wgpu::TextureFormat) -> wgpu::TextureFormatFeatures,
) -> Vec<Check> {
    let both = |(index, format): (u32, wgpu::TextureFormat)| {
        let is_writable = features(format.remove_srgb_suffix())
            .allowed_usages
            .contains(wgpu::TextureUsages::STORAGE_BINDING);
        let output = if is_writable { Store::Texture(format) } else { Store::Tensor(DType::F32) };
        let whole = Picture { hidden: 0.3, ..Picture::new(Store::Texture(format), output) };
        [whole, Picture { mip_level: 1 + index % 2, layer: index % 3, ..whole }].map(|picture| {
            Check {
                subject: Subject::Picture(picture),
                ..picture.case(Kind::Instance, Layout::Nhwc, [1, 3 + 4 * index as usize, 67]).into()
            }
        })
    };
    (0..).zip(Store::formats()).flat_map(both).collect()
}

/// Each way to read and write an image. Every device can write these formats.
fn pictures() -> impl Iterator<Item = Check> {
    use Store::{Pixels, Tensor, Texture};
    use wgpu::TextureFormat::{
        Bgra8Unorm, R8Unorm, R32Float, Rgba8Unorm, Rgba8UnormSrgb, Rgba16Float,
    };
    let cut_out = |input, output| Picture { hidden: 0.3, ..Picture::new(input, output) };
    let srgb = cut_out(Texture(Rgba8UnormSrgb), Texture(Rgba8UnormSrgb));
    let all = [
        (Picture { is_styled: true, mip_level: 1, layer: 1, ..srgb }, Kind::Instance, Layout::Nhwc),
        (Picture::new(Pixels(R8Unorm), Texture(R32Float)), Kind::BatchTraining, Layout::Nhwc),
        (cut_out(Pixels(Bgra8Unorm), Tensor(DType::F16)), Kind::Batch, Layout::Nchw),
        (cut_out(Pixels(Rgba16Float), Tensor(DType::U8)), Kind::Group(1), Layout::Nhwc),
        (Picture::new(Tensor(DType::BF16), Pixels(Rgba8Unorm)), Kind::Instance, Layout::Nchw),
    ];
    all.into_iter().map(|(picture, kind, layout)| Check {
        subject: Subject::Picture(picture),
        ..picture.case(kind, layout, [1, 36, 131]).into()
    })
}

fn rare_paths() -> Vec<Check> {
    use DType::{BF16, F16, F32};
    use Kind::{BatchTraining, Group, Instance, Layer};
    use Layout::{Nchw, Nhwc};
    let on_buffers = |choice: &str, case: Case, arrangement| Check {
        choice: choice.into(),
        arrangement: Some(arrangement),
        ..case.into()
    };
    let apart = Arrangement::default();
    let arena =
        Arrangement { one_buffer: true, lends_scratch: true, gradient_in_place: true, ..apart };
    let parameters = Arrangement { parameters_in_buffers: true, ..apart };
    vec![
        // Several workgroups hold a set.
        on_buffers(
            &format!("cooperative,{CROWDED}"),
            Case::new(Instance, F32, Nchw, &[1, 3, 3001]),
            arena,
        ),
        // A second dispatch writes the edges of ragged runs.
        on_buffers(
            "auto,discrete,small_share=0,fused_grid=2",
            Case::new(Instance, F16, Nchw, &[1, 3, 2001]).with_backward(),
            apart,
        ),
        // Buffers end inside a vector, and are reached a word at a time. Teams write their own edges.
        on_buffers(
            "fused,discrete",
            Case::new(Instance, F32, Nchw, &[1, 3, 1001]),
            Arrangement { unpadded: true, ..parameters },
        ),
        // A team sums the parameters' gradients over several rows.
        on_buffers(
            "auto,discrete,workgroup_bytes=4096",
            Case::new(Layer(-1), BF16, Nchw, &[9, 256]).with_backward(),
            parameters,
        ),
        // Groups merge through workgroup memory.
        on_buffers(
            "auto,discrete",
            Case { eps: 1e-37, ..Case::new(Group(2), F16, Nhwc, &[2, 8, 9]).with_backward() },
            arena,
        ),
        // One invocation takes columns that share words.
        on_buffers(
            "auto,software",
            Case { in_place: true, ..Case::new(Instance, F16, Nhwc, &[9, 3, 2]) },
            apart,
        ),
        // Strides part words, which are then written by atomics.
        Check {
            gaps: &[0, 1],
            ..on_buffers("auto,discrete", Case::new(Instance, BF16, Nhwc, &[2, 3, 5]), arena)
        },
        // Sums are carried across pieces, and small arrays through the scratch.
        Check {
            is_confined: true,
            ..on_buffers(
                "split,discrete",
                Case { residual: true, ..Case::new(BatchTraining, F32, Nchw, &[4, 2, 1024]) }
                    .with_backward(),
                parameters,
            )
        },
    ]
}

impl Check {
    /// The worst error as a share of what is allowed, or what went wrong.
    pub async fn on_gpu(&self, gpu: &GpuNorm) -> Result<f64, String> {
        let retargeted = || {
            let mut target = gpu.target().with_choice(gpu.target().choice().changed(&self.choice)?);
            if self.is_confined {
                target.limits.max_storage_buffers_per_shader_stage = 4;
                (target.limits.max_storage_buffer_binding_size, target.subgroup_size) =
                    (16 << 10, 1);
            }
            gpu.with_target(target)
        };
        let gpu = retargeted().map_err(|error| error.to_string())?;
        match self.subject {
            Subject::Tensors => {}
            Subject::Picture(picture) => return picture.on_gpu(&self.case, &gpu).await,
            Subject::Records { smooths } => return blend_records(&gpu, smooths).await,
        }
        let Some(how) = self.arrangement else { return self.on_slices(&gpu).await };
        let (case, data) = (&self.case, self.case.data());
        let gaps: Gaps =
            [0; 2].map(|offset| Spacing { offset, gaps: self.gaps.into(), moved_inside: 0 });
        let placements = Placements::new(case, &gaps);
        let (scattered, blank) = placements.scatter(case, &data);
        let outcome =
            on_buffers(&gpu, case, &placements.tensor(case), &scattered, blank, how).await;
        let outcome = placements.gather(outcome.map_err(|error| error.to_string())?)?;
        Reference::new(case, &data).verify(&outcome)
    }

    /// The same for the case alone, on any back end.
    pub async fn on_slices(&self, norm: &impl BackEnd) -> Result<f64, String> {
        if let Subject::Picture(picture) = self.subject {
            return picture.on_slices(&self.case, norm).await;
        }
        let data = self.case.data();
        let outcome =
            Outcome::of(&self.case, &data, norm).await.map_err(|error| error.to_string())?;
        Reference::new(&self.case, &data).verify(&outcome)
    }
}

impl std::fmt::Display for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let memory = if self.arrangement.is_some() { "buffers" } else { "slices" };
        match self.subject {
            Subject::Tensors => write!(f, "{} on {memory}, as {}", self.case, self.choice),
            Subject::Picture(Picture { input, output, .. }) => {
                write!(f, "{:?} from {input:?} to {output:?}", self.case.kind)
            }
            Subject::Records { smooths } => {
                write!(f, "{} statistics", if smooths { "smoothing" } else { "merging" })
            }
        }
    }
}
