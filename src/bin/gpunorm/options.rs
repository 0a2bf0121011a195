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
    /// Added to the variance
    #[arg(long, default_value = "1e-5", allow_hyphen_values = true)]
    pub eps: f32,
    /// group: how many groups of channels
    #[arg(long)]
    groups: Option<usize>,
    /// layer, rms: the first normalized axis [default: -1]
    #[arg(long)]
    axis: Option<isize>,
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
        use LayerName::{Batch, Group, Instance, Layer, Rms};
        let misplaced = [
            (self.groups.is_some() && self.layer != Group, "--groups applies only to group norm"),
            (
                self.axis.is_some() && !matches!(self.layer, Layer | Rms),
                "--axis applies only to layer and rms norm",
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
        Ok(match self.layer {
            Instance => Kind::Instance,
            Batch if self.training => Kind::BatchTraining,
            Batch => Kind::Batch,
            Group => Kind::Group(self.groups.context("--groups is needed for group norm")?),
            Layer => Kind::Layer(self.axis.unwrap_or(-1)),
            Rms => Kind::Rms(self.axis.unwrap_or(-1)),
        })
    }

    pub fn layout(&self) -> Layout {
        match (self.layout, self.layer) {
            (LayoutName::Nchw, _) | (_, LayerName::Layer | LayerName::Rms) => Layout::Nchw,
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
        Error::Groups { .. } => "--groups".into(),
        Error::Epsilon(_) => "--eps".into(),
        Error::Momentum => "--momentum".into(),
        Error::NegativeVariance { .. } => "--var".into(),
        Error::Activation(_) => "--slope".into(),
        Error::LengthPastAxis { .. } => "--lengths".into(),
        Error::Overlap(..) => "--in-place".into(),
        Error::Length { operand, .. } | Error::Unsupported { operand, .. } => match operand {
            Operand::RunningMean => "--mean".into(),
            Operand::RunningVar => "--var".into(),
            _ => format!("--{operand}").replace('_', "-"),
        },
        Error::Rank { .. } | Error::TooLarge(_) | Error::OneValuePerChannel => tensor.into(),
        _ => "--device".into(),
    };
    anyhow!("{option}: {error}")
}
