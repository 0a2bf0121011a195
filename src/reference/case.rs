//! A layer with its tensor and options, and seeded random data for it.

use super::Reference;
use crate::{
    Activation, Aliasing, DType, Gradients, Layer, Layout, Lengths, Operand, Param, Pass, Running,
    TensorDesc,
};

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
    pub fn has_mean(self) -> bool {
        !matches!(self, Self::Rms(_))
    }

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

    pub fn sets(&self) -> usize {
        self.statistics.iter().product()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Affine {
    Scalar(f32),
    PerChannel,
    PerSample,
}

impl Affine {
    fn len(self, shapes: &Shapes) -> usize {
        let channels: usize = shapes.channels.iter().product();
        match self {
            Self::Scalar(_) => 1,
            Self::PerChannel => channels,
            Self::PerSample => shapes.samples * channels,
        }
    }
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
    /// The forward pass writes its statistics, if it computes any.
    pub saves_statistics: bool,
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
            saves_statistics: true,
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
            saves_statistics: true,
            ..self
        }
    }

    pub fn tensor(&self) -> TensorDesc {
        TensorDesc::new(self.dtype, self.layout, &self.shape)
    }

    /// The forward pass, and the backward pass if there is one.
    pub fn passes(&self) -> impl Iterator<Item = Pass> + use<> {
        let saves = self.saves_statistics && self.kind != Kind::Batch;
        let forward = if saves { Pass::ForwardWithStatistics } else { Pass::Forward };
        [forward].into_iter().chain(self.backward.map(Pass::Backward))
    }

    pub fn last_pass(&self) -> Pass {
        self.passes().last().unwrap_or_default()
    }

    pub fn aliasing(&self) -> Aliasing {
        if self.in_place { Aliasing::in_place() } else { Aliasing::default() }
    }

    pub fn dtype_of(&self, operand: Operand) -> DType {
        if operand.is_tensor() { self.dtype } else { DType::F32 }
    }

    /// How many values the case's passes write to an operand.
    pub fn result_len(&self, operand: Operand) -> usize {
        let (shapes, wanted) = (self.shapes(), self.backward.unwrap_or_default());
        let (is_written, len) = match operand {
            Operand::Output => (true, self.elements()),
            Operand::GradInput => (wanted.input, self.elements()),
            Operand::GradResidual => (wanted.residual, self.elements()),
            Operand::GradScale => (wanted.scale, self.scale.len(&shapes)),
            Operand::GradBias => (wanted.bias, self.bias.len(&shapes)),
            Operand::RunningMean | Operand::RunningVar => (self.running.is_some(), shapes.sets()),
            Operand::Statistics => {
                (self.saves_statistics && self.kind != Kind::Batch, shapes.sets())
            }
            _ => (false, 0),
        };
        if is_written { len } else { 0 }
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
            _ => uniform(Affine::len(affine, &self.shapes()), low, high),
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
            self.dtype.widen(&self.dtype.narrow(&values))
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

    /// The layer, with the data's parameters.
    pub fn layer(&self, data: &Data) -> Layer {
        let param = |affine, values: &Vec<f32>| {
            if let Affine::Scalar(value) = affine { Param::Scalar(value) } else { values.into() }
        };
        let (scale, bias) = (param(self.scale, &data.scale), param(self.bias, &data.bias));
        self.layer_with(
            [scale, bias, (&data.mean).into(), (&data.var).into()],
            (&data.lengths).into(),
        )
    }

    /// The layer, with its parameters in `f32` buffers.
    pub fn layer_on_buffers(&self) -> Layer {
        let param = |affine| match affine {
            Affine::Scalar(value) => Param::Scalar(value),
            Affine::PerChannel => Param::Buffer(DType::F32),
            Affine::PerSample => Param::BufferPerSample(DType::F32),
        };
        self.layer_with(
            [self.scale, self.bias, Affine::PerChannel, Affine::PerChannel].map(param),
            Lengths::Buffer,
        )
    }

    fn layer_with(&self, [scale, bias, mean, var]: [Param; 4], lengths: Lengths) -> Layer {
        let mut layer = self
            .kind
            .layer(mean, var)
            .scale(scale)
            .bias(bias)
            .eps(self.eps)
            .activation(self.activation);
        if self.residual {
            layer = layer.residual();
        }
        if self.lengths {
            layer = layer.lengths(lengths);
        }
        self.running.into_iter().fold(layer, Layer::running)
    }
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
