//! A layer on seeded random data, with its answer in f64. `check`, `bench`, the tests and the
//! benchmarks all use this.

mod outcome;
mod reference;

use gpunorm::{
    Activation, DType, Element, Gradients, Layer, Layout, Param, Running, TensorDesc, bf16, f16,
};
pub use outcome::{Outcome, Typed};
pub use reference::Reference;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Instance,
    Batch,
    BatchTraining,
    Group(usize),
    Layer(isize),
    Rms(isize),
}

impl Kind {
    /// Only `Batch` uses `mean` and `var`.
    pub fn layer(self, mean: Param, var: Param) -> Layer {
        match self {
            Self::Instance => Layer::instance(),
            Self::Batch => Layer::batch(mean, var),
            Self::BatchTraining => Layer::batch_training(),
            Self::Group(groups) => Layer::group(groups),
            Self::Layer(axis) => Layer::layer(axis),
            Self::Rms(axis) => Layer::rms(axis),
        }
    }
}

/// The shapes that go with a valid tensor.
#[derive(Clone, Debug)]
pub struct Shapes {
    pub rank: usize,
    pub samples: usize,
    /// Of a scale or a bias.
    pub channels: Vec<usize>,
    pub statistics: Vec<usize>,
    /// Whether the channels are the normalized axes of layer or RMS norm.
    pub trailing: bool,
}

impl Shapes {
    pub fn new(kind: Kind, layout: Layout, shape: &[usize]) -> Self {
        let rank = shape.len();
        if let Kind::Layer(axis) | Kind::Rms(axis) = kind {
            let (leading, normalized) = shape.split_at(axis.rem_euclid(rank as isize) as usize);
            let samples = leading.first().copied().unwrap_or(1);
            return Self {
                rank,
                samples,
                channels: normalized.into(),
                statistics: leading.into(),
                trailing: true,
            };
        }
        let (samples, channels) =
            (shape[0], shape[if layout == Layout::Nchw { 1 } else { rank - 1 }]);
        let statistics = match kind {
            Kind::Instance => vec![samples, channels],
            Kind::Group(groups) => vec![samples, groups],
            _ => vec![channels],
        };
        Self { rank, samples, channels: vec![channels], statistics, trailing: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Affine {
    Scalar(f32),
    PerChannel,
    PerSample,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub kind: Kind,
    pub dtype: DType,
    pub layout: Layout,
    /// In memory order.
    pub shape: Vec<usize>,
    pub eps: f32,
    pub scale: Affine,
    pub bias: Affine,
    pub activation: Activation,
    pub residual: bool,
    pub lengths: bool,
    pub running: Option<Running>,
    pub in_place: bool,
    /// The gradients of a backward pass, if one follows.
    pub backward: Option<Gradients>,
    /// Added to the input, whose spread is about 1.
    pub mean: f32,
    pub seed: u64,
}

/// A case's arrays. Those that it does not use are empty. Tensors hold values of its type exactly.
#[derive(Clone, Debug, Default)]
pub struct Data {
    pub input: Vec<f32>,
    pub residual: Vec<f32>,
    pub grad_output: Vec<f32>,
    pub scale: Vec<f32>,
    pub bias: Vec<f32>,
    pub mean: Vec<f32>,
    pub var: Vec<f32>,
    pub lengths: Vec<u32>,
}

impl Case {
    /// `shape` is `[N, C, ...]` whatever the layout.
    pub fn new(kind: Kind, dtype: DType, layout: Layout, shape: &[usize]) -> Self {
        let mut shape = shape.to_vec();
        if layout == Layout::Nhwc && shape.len() > 1 {
            shape[1..].rotate_left(1);
        }
        Self {
            kind,
            dtype,
            layout,
            shape,
            eps: 1e-5,
            scale: Affine::PerChannel,
            bias: if matches!(kind, Kind::Rms(_)) {
                Affine::Scalar(0.0)
            } else {
                Affine::PerChannel
            },
            activation: Activation::Identity,
            residual: false,
            lengths: false,
            running: (kind == Kind::BatchTraining).then(Running::default),
            in_place: false,
            backward: None,
            mean: 0.0,
            seed: 0,
        }
    }

    /// Adds a backward pass with every gradient that the case has.
    pub fn with_backward(self) -> Self {
        let [scale, bias] =
            [self.scale, self.bias].map(|affine| !matches!(affine, Affine::Scalar(_)));
        Self {
            backward: Some(Gradients { input: true, residual: self.residual, scale, bias }),
            in_place: false,
            ..self
        }
    }

    pub fn tensor(&self) -> TensorDesc {
        TensorDesc::new(self.dtype, self.layout, &self.shape)
    }

    pub fn shapes(&self) -> Shapes {
        Shapes::new(self.kind, self.layout, &self.shape)
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of the first spatial axis.
    pub fn positions(&self) -> usize {
        self.shape[if self.layout == Layout::Nchw { 2 } else { 1 }]
    }

    pub fn data(&self) -> Data {
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let Shapes { samples, channels, .. } = self.shapes();
        let (len, channels) = (self.elements(), channels.iter().product::<usize>());
        let lengths = (0..if self.lengths { samples } else { 0 })
            .map(|_| rng.u32(..=self.positions() as u32))
            .collect();
        let mut uniform = |len: usize, low: f32, high: f32| {
            (0..len).map(|_| low + (high - low) * rng.f32()).collect::<Vec<_>>()
        };
        let mut affine = |affine, low, high| match affine {
            Affine::Scalar(value) => vec![value],
            Affine::PerChannel => uniform(channels, low, high),
            Affine::PerSample => uniform(samples * channels, low, high),
        };
        let (scale, bias) = (affine(self.scale, -2.0, 2.0), affine(self.bias, -1.0, 1.0));
        let given = if self.kind == Kind::Batch || self.running.is_some() { channels } else { 0 };
        let (mean, var) =
            (uniform(given, self.mean - 1.0, self.mean + 1.0), uniform(given, 0.1, 4.0));
        let mut tensor = |used: bool, mean: f32, drift: f32| {
            let mut values = uniform(if used { len } else { 0 }, mean - 2.0, mean + 2.0);
            // The drift makes a dropped or doubled chunk show in the statistics.
            values
                .iter_mut()
                .enumerate()
                .for_each(|(index, value)| *value += drift * index as f32 / len as f32);
            from_bytes(self.dtype, &to_bytes(self.dtype, &values))
        };
        let (input, residual, grad_output) = (
            tensor(true, self.mean, 8.0),
            tensor(self.residual, 0.0, 0.0),
            tensor(self.backward.is_some(), 0.0, 1.0),
        );
        let mut data = Data { input, residual, grad_output, scale, bias, mean, var, lengths };
        if self.backward.is_some() {
            // At a kink, the least rounding error flips the slope.
            for index in Reference::near_kinks(self, &data) {
                data.grad_output[index] = 0.0;
            }
        }
        data
    }

    pub fn layer(&self, data: &Data) -> Layer {
        let param = |affine, values: &Vec<f32>| {
            if let Affine::Scalar(value) = affine { Param::Scalar(value) } else { values.into() }
        };
        let layer = self.kind.layer((&data.mean).into(), (&data.var).into());
        self.options(layer, data)
            .scale(param(self.scale, &data.scale))
            .bias(param(self.bias, &data.bias))
    }

    /// Gives a layer all of the case's options but the scale and the bias.
    pub fn options(&self, layer: Layer, data: &Data) -> Layer {
        let mut layer = layer.eps(self.eps).activation(self.activation);
        if self.residual {
            layer = layer.residual();
        }
        if self.lengths {
            layer = layer.lengths(&data.lengths);
        }
        self.running.into_iter().fold(layer, Layer::running)
    }
}

pub fn narrowed<T: Element>(values: &[f32]) -> Vec<T> {
    values.iter().map(|&value| T::from_f32(value)).collect()
}

pub fn widened<T: Element>(values: &[T]) -> Vec<f32> {
    values.iter().map(|&value| value.into()).collect()
}

pub fn to_bytes(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype {
        DType::F32 => bytemuck::cast_slice(values).to_vec(),
        DType::F16 => bytemuck::cast_slice(&narrowed::<f16>(values)).to_vec(),
        DType::BF16 => bytemuck::cast_slice(&narrowed::<bf16>(values)).to_vec(),
    }
}

pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    match dtype {
        DType::F32 => bytemuck::pod_collect_to_vec(bytes),
        DType::F16 => widened::<f16>(&bytemuck::pod_collect_to_vec(bytes)),
        DType::BF16 => widened::<bf16>(&bytemuck::pod_collect_to_vec(bytes)),
    }
}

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
    cases
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let backward = if self.backward.is_some() { " with backward" } else { "" };
        f.pad(&format!(
            "{:?} {} {:?} {:?}{backward}",
            self.kind, self.dtype, self.layout, self.shape
        ))
    }
}
