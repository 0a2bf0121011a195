//! The options that describe a layer, which most commands share.

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use gpunorm::{Activation, DType, Error, Layout, Operand, Running};

use gpunorm::reference::Kind;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LayerName {
    Instance,
    Batch,
    Group,
    Layer,
    Rms,
    L2,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LayoutName {
    Nchw,
    Nhwc,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ActivationName {
    Relu,
    Relu6,
    LeakyRelu,
    Silu,
    Gelu,
    GeluTanh,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum TypeName {
    F32,
    F16,
    Bf16,
}

impl From<TypeName> for DType {
    fn from(name: TypeName) -> Self {
        match name {
            TypeName::F32 => Self::F32,
            TypeName::F16 => Self::F16,
            TypeName::Bf16 => Self::BF16,
        }
    }
}

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct LayerOptions {
    layer: LayerName,
    /// Channels on axis 1, or on the last axis
    #[arg(long, default_value = "nchw")]
    layout: LayoutName,
    /// Added to the variance [default: 1e-5]; l2: the least norm to divide by [default: 1e-12]
    #[arg(long, allow_hyphen_values = true)]
    eps: Option<f32>,
    /// group: how many groups of channels
    #[arg(long)]
    groups: Option<usize>,
    /// layer, rms, l2: the first normalized axis [default: -1]
    #[arg(long)]
    axis: Option<isize>,
    /// In place of --axis: exactly these adjacent axes
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', allow_hyphen_values = true, action = clap::ArgAction::Set)]
    pub axes: Vec<isize>,
    /// Added to the scale in f32, for weights that are stored as gamma - 1
    #[arg(long, default_value = "0", value_name = "K", allow_hyphen_values = true)]
    pub scale_offset: f32,
    /// The output's type [default: the input's]
    #[arg(long, value_name = "DTYPE")]
    output_dtype: Option<TypeName>,
    /// Applied in the same pass; gelu is the erf form
    #[arg(long)]
    activation: Option<ActivationName>,
    /// leaky-relu: the slope below zero [default: 0.01]
    #[arg(long, allow_hyphen_values = true)]
    slope: Option<f32>,
    /// batch: take statistics from the batch
    #[arg(long)]
    training: bool,
    /// The batch's weight in the running statistics [default: 0.1]
    #[arg(long, allow_hyphen_values = true)]
    momentum: Option<f32>,
    /// Keep a biased running variance, as ONNX does
    #[arg(long)]
    biased_running_var: bool,
    /// Write the result over the input in memory; files are not changed
    #[arg(long)]
    pub in_place: bool,
}

impl LayerOptions {
    /// The layer, once every option is known to apply to it.
    pub fn kind(&self) -> Result<Kind> {
        use LayerName::{Batch, Group, Instance, L2, Layer, Rms};
        let has_axes = matches!(self.layer, Layer | Rms | L2);
        let misplaced = [
            (self.groups.is_some() && self.layer != Group, "--groups applies only to group norm"),
            (self.axis.is_some() && !has_axes, "--axis applies only to layer, rms and l2 norm"),
            (!self.axes.is_empty() && !has_axes, "--axes applies only to layer, rms and l2 norm"),
            (
                !self.axes.is_empty() && self.axis.is_some(),
                "--axes stands in place of --axis; give one of them",
            ),
            (
                self.slope.is_some() && self.activation != Some(ActivationName::LeakyRelu),
                "--slope needs --activation leaky-relu",
            ),
            (self.training && self.layer != Batch, "--training applies only to batch norm"),
            (self.momentum.is_some() && !self.training, "--momentum needs --training"),
            (self.biased_running_var && !self.training, "--biased-running-var needs --training"),
        ];
        for (is_misplaced, message) in misplaced {
            ensure!(!is_misplaced, message);
        }
        let momentum = self.running().weight;
        ensure!((0.0..=1.0).contains(&momentum), "--momentum must be between 0 and 1");
        ensure!(self.scale_offset.is_finite(), "--scale-offset must be finite in f32");
        Ok(match self.layer {
            Instance => Kind::Instance,
            Batch if self.training => Kind::BatchTraining,
            Batch => Kind::Batch,
            Group => Kind::Group(self.groups.context("--groups is needed for group norm")?),
            Layer => Kind::Layer(self.axis.unwrap_or(-1)),
            Rms => Kind::Rms(self.axis.unwrap_or(-1)),
            L2 => Kind::L2(self.axis.unwrap_or(-1)),
        })
    }

    pub fn eps(&self) -> f32 {
        self.eps.unwrap_or(if self.layer == LayerName::L2 { 1e-12 } else { 1e-5 })
    }

    pub fn output_dtype(&self, input: DType) -> Result<DType> {
        let output = self.output_dtype.map_or(input, DType::from);
        ensure!(
            !self.in_place || output == input,
            "--in-place needs an output of the input's type, but --output-dtype is {output}"
        );
        Ok(output)
    }

    pub fn layout(&self) -> Layout {
        match (self.layout, self.layer) {
            (LayoutName::Nchw, _) | (_, LayerName::Layer | LayerName::Rms | LayerName::L2) => {
                Layout::Nchw
            }
            (LayoutName::Nhwc, _) => Layout::Nhwc,
        }
    }

    pub fn activation(&self) -> Activation {
        match self.activation {
            None => Activation::Identity,
            Some(ActivationName::Relu) => Activation::Relu,
            Some(ActivationName::Relu6) => Activation::Clamp(0.0, 6.0),
            Some(ActivationName::LeakyRelu) => Activation::LeakyRelu(self.slope.unwrap_or(0.01)),
            Some(ActivationName::Silu) => Activation::Silu,
            Some(ActivationName::Gelu) => Activation::Gelu,
            Some(ActivationName::GeluTanh) => Activation::GeluTanh,
        }
    }

    pub fn running(&self) -> Running {
        Running { weight: self.momentum.unwrap_or(0.1), unbiased: !self.biased_running_var }
    }
}

/// Names the option behind one of the library's errors. `tensor` is the one that gave the shape.
pub fn blame(error: Error, tensor: &str) -> anyhow::Error {
    let option = match &error {
        Error::Axis { .. } => "--axis".into(),
        Error::AxesApart(_) => "--axes".into(),
        Error::Groups { .. } => "--groups".into(),
        Error::Epsilon(_) => "--eps".into(),
        Error::Momentum => "--momentum".into(),
        Error::NegativeVariance { .. } => "--var".into(),
        Error::Activation(_) => "--slope".into(),
        Error::LengthPastAxis { .. } => "--lengths".into(),
        Error::Overlap(..) => "--in-place".into(),
        Error::Length { operand, .. }
        | Error::Unsupported { operand, .. }
        | Error::Shape { operand, .. } => match operand {
            Operand::Addend | Operand::BroadcastAddend => "--add".into(),
            Operand::RunningMean => "--mean".into(),
            Operand::RunningVar => "--var".into(),
            _ => format!("--{operand}").replace('_', "-"),
        },
        Error::Rank { .. } | Error::TooLarge(_) | Error::OneValuePerChannel => tensor.into(),
        _ => "--device".into(),
    };
    anyhow!("{option}: {error}")
}
