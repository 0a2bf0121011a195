//! A layer with its tensor and options, and seeded random data for it.

use super::{Kind, Reference, Shapes};
use crate::{
    Activation, Aliasing, DType, Gradients, Layer, Layout, Lengths, Operand, Param, Pass, Running,
    TensorDesc,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Affine {
    Scalar(f32),
    PerChannel,
    PerSample,
    /// It varies along the tensor's axes whose bits are set, from the lowest for axis 0.
    Along(u32),
}

/// What is added before the statistics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Addend {
    None,
    Whole { dtype: DType, writes_sum: bool },
    Broadcast(Affine),
}

#[derive(Clone, Debug)]
pub struct Case {
    pub kind: Kind,
    /// If there are any, they stand in for the kind's own axis.
    pub axes: Vec<isize>,
    pub dtype: DType,
    /// Unless it is the input's.
    pub output_dtype: Option<DType>,
    pub layout: Layout,
    /// In memory order.
    pub shape: Vec<usize>,
    pub eps: f32,
    pub scale: Affine,
    pub scale_offset: f32,
    pub bias: Affine,
    pub addend: Addend,
    pub activation: Activation,
    pub residual: bool,
    pub lengths: bool,
    pub running: Option<Running>,
    pub in_place: bool,
    /// The forward pass writes its statistics, if it computes any.
    pub saves_statistics: bool,
    /// The gradients of a backward pass, if one follows.
    pub backward: Option<Gradients>,
    /// The parameters' gradients are added to [`EARLIER_GRADIENT`].
    pub accumulates: bool,
    /// Added to the input, whose spread is about 1.
    pub mean: f32,
    pub seed: u64,
}

/// What the parameters' gradients hold before a case accumulates into them.
pub const EARLIER_GRADIENT: f32 = 3.0;

/// A case's arrays. Those that it does not use are empty. Tensors hold values of its type exactly.
#[derive(Clone, Debug, Default)]
pub struct Data {
    pub input: Vec<f32>,
    pub residual: Vec<f32>,
    pub addend: Vec<f32>,
    pub grad_output: Vec<f32>,
    pub grad_sum: Vec<f32>,
    pub broadcast_addend: Vec<f32>,
    pub scale: Vec<f32>,
    pub bias: Vec<f32>,
    pub mean: Vec<f32>,
    pub var: Vec<f32>,
    pub lengths: Vec<u32>,
    /// For each element, if any are in transparent pixels.
    pub is_hidden: Vec<bool>,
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
            axes: Vec::new(),
            output_dtype: None,
            scale_offset: 0.0,
            addend: Addend::None,
            accumulates: false,
            eps: if matches!(kind, Kind::L2(_)) { 1e-12 } else { 1e-5 },
            scale: Affine::PerChannel,
            bias: if !kind.has_mean() { Affine::Scalar(0.0) } else { Affine::PerChannel },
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
        let mut tensor = TensorDesc::new(self.dtype, self.layout, &self.shape);
        if let Addend::Whole { dtype, .. } = self.addend {
            tensor = tensor.addend_dtype(dtype);
        }
        self.output_dtype.into_iter().fold(tensor, TensorDesc::output_dtype)
    }

    /// A parameter's shape, in the tensor's rank.
    pub fn shape_of(&self, affine: Affine) -> Vec<usize> {
        let shapes = self.shapes();
        let along = |axes: u32| {
            self.shape
                .iter()
                .enumerate()
                .map(move |(axis, &size)| if axes >> axis & 1 == 1 { size } else { 1 })
        };
        match affine {
            Affine::Scalar(_) => along(0).collect(),
            Affine::PerChannel => shapes.broadcast(1),
            Affine::PerSample => shapes.broadcast(shapes.samples),
            Affine::Along(axes) => along(axes).collect(),
        }
    }

    fn len_of(&self, affine: Affine) -> usize {
        self.shape_of(affine).iter().product()
    }

    pub fn broadcast_addend(&self) -> Option<Affine> {
        if let Addend::Broadcast(affine) = self.addend { Some(affine) } else { None }
    }

    fn has_whole_addend(&self) -> bool {
        matches!(self.addend, Addend::Whole { .. })
    }

    fn writes_sum(&self) -> bool {
        matches!(self.addend, Addend::Whole { writes_sum: true, .. })
    }

    /// An addend gets a gradient whenever the input does.
    fn has_addend_gradient(&self) -> bool {
        self.backward.is_some_and(|wanted| wanted.input)
            && !matches!(self.addend, Addend::None | Addend::Broadcast(Affine::Scalar(_)))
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
        if operand.is_tensor() { self.tensor().dtype_of(operand) } else { DType::F32 }
    }

    /// How many values the case's passes write to an operand.
    pub fn result_len(&self, operand: Operand) -> usize {
        let (shapes, wanted) = (self.shapes(), self.backward.unwrap_or_default());
        let (is_written, len) = match operand {
            Operand::Output => (true, self.elements()),
            Operand::GradInput => (wanted.input, self.elements()),
            Operand::GradResidual => (wanted.residual, self.elements()),
            Operand::GradScale => (wanted.scale, self.len_of(self.scale)),
            Operand::GradBias => (wanted.bias, self.len_of(self.bias)),
            Operand::Sum => (self.writes_sum(), self.elements()),
            Operand::GradAddend => {
                (self.has_addend_gradient() && self.has_whole_addend(), self.elements())
            }
            Operand::GradBroadcastAddend => (
                self.has_addend_gradient(),
                self.broadcast_addend().map_or(0, |own| self.len_of(own)),
            ),
            Operand::RunningMean | Operand::RunningVar => (self.running.is_some(), shapes.sets()),
            Operand::Statistics => {
                (self.saves_statistics && self.kind != Kind::Batch, shapes.sets())
            }
            _ => (false, 0),
        };
        if is_written { len } else { 0 }
    }

    pub fn shapes(&self) -> Shapes {
        Shapes::new(self.kind, &self.axes, self.layout, &self.shape)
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
            _ => uniform(self.len_of(affine), low, high),
        };
        let (scale, bias) = (affine(self.scale, -2.0, 2.0), affine(self.bias, -1.0, 1.0));
        let broadcast_addend =
            self.broadcast_addend().map_or(Vec::new(), |own| affine(own, -2.0, 2.0));
        let given = if self.kind == Kind::Batch || self.running.is_some() { channels } else { 0 };
        let (mean, var) =
            (uniform(given, self.mean - 1.0, self.mean + 1.0), uniform(given, 0.1, 4.0));
        let mut tensor = |operand, used: bool, mean: f32, drift: f32| {
            let mut values = uniform(if used { len } else { 0 }, mean - 2.0, mean + 2.0);
            // The drift makes a dropped or doubled chunk show in the statistics.
            values
                .iter_mut()
                .enumerate()
                .for_each(|(index, value)| *value += drift * index as f32 / len as f32);
            let dtype = self.dtype_of(operand);
            dtype.widen(&dtype.narrow(&values))
        };
        let mut data = Data {
            input: tensor(Operand::Input, true, self.mean, 8.0),
            residual: tensor(Operand::Residual, self.residual, 0.0, 0.0),
            grad_output: tensor(Operand::GradOutput, self.backward.is_some(), 0.0, 1.0),
            addend: tensor(Operand::Addend, self.has_whole_addend(), 1.0, -2.0),
            grad_sum: tensor(
                Operand::GradSum,
                self.writes_sum() && self.backward.is_some(),
                0.0,
                1.0,
            ),
            broadcast_addend,
            scale,
            bias,
            mean,
            var,
            lengths,
            is_hidden: Vec::new(),
        };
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
        let arrays = data.floats();
        let values = |operand| {
            arrays
                .iter()
                .find(|array| array.0 == operand)
                .map_or(Param::Scalar(0.0), |array| array.1.into())
        };
        self.layer_with(values, (&data.lengths).into())
    }

    /// The layer, with its parameters in `f32` buffers.
    pub fn layer_on_buffers(&self) -> Layer {
        self.layer_with(|_| Param::Buffer(DType::F32), Lengths::Buffer)
    }

    fn layer_with(&self, array: impl Fn(Operand) -> Param, lengths: Lengths) -> Layer {
        let param = |operand, affine| match (affine, array(operand)) {
            (Affine::Scalar(value), _) => Param::Scalar(value),
            (Affine::PerChannel, flat) => flat,
            (Affine::PerSample, Param::Buffer(dtype)) => Param::BufferPerSample(dtype),
            (Affine::PerSample, flat) if !self.shapes().are_normalized => flat,
            (_, values) => values.shape(self.shape_of(affine)),
        };
        let mut layer = self
            .kind
            .layer(&self.axes, array(Operand::Mean), array(Operand::Var))
            .scale(param(Operand::Scale, self.scale))
            .scale_offset(self.scale_offset)
            .bias(param(Operand::Bias, self.bias))
            .eps(self.eps)
            .activation(self.activation);
        layer = match self.addend {
            Addend::None => layer,
            Addend::Whole { writes_sum: false, .. } => layer.addend(),
            Addend::Whole { writes_sum: true, .. } => layer.addend().sum(),
            Addend::Broadcast(affine) => {
                layer.broadcast_addend(param(Operand::BroadcastAddend, affine))
            }
        };
        if self.has_addend_gradient() {
            layer = layer.addend_gradients();
        }
        if self.accumulates {
            layer = layer.accumulate_gradients();
        }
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
