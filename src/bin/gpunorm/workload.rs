//! The options that describe a layer and a tensor with no files, which `bench` and `explain` share.

use anyhow::{Result, ensure};
use gpunorm::reference::{Addend, Affine, Case, Kind};

use crate::options::{LayerOptions, TypeName, blame};

#[derive(clap::Args)]
pub struct WorkloadOptions {
    /// N,C,... whatever the layout
    #[arg(long, required = true, value_delimiter = ',', action = clap::ArgAction::Set)]
    shape: Vec<usize>,
    /// The element type
    #[arg(long, default_value = "f32")]
    dtype: TypeName,
    /// One scale for all channels [default: one for each]
    #[arg(long, value_name = "NUMBER", allow_hyphen_values = true)]
    scale: Option<f32>,
    /// One bias for all channels [default: one for each, or none for rms and l2]
    #[arg(long, value_name = "NUMBER", allow_hyphen_values = true)]
    bias: Option<f32>,
    /// Add a residual
    #[arg(long)]
    with_residual: bool,
    /// Add a tensor before the statistics, and write the sum
    #[arg(long)]
    with_addend: bool,
    /// Add a parameter before the statistics that varies along these axes, in memory order
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', conflicts_with = "with_addend", action = clap::ArgAction::Set)]
    addend_along: Vec<usize>,
    /// The scale and the bias vary along these axes, in memory order [default: the channels]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', action = clap::ArgAction::Set)]
    affine_along: Vec<usize>,
    /// The backward pass, with all its gradients
    #[arg(long)]
    backward: bool,
    #[command(flatten)]
    layer: LayerOptions,
}

impl WorkloadOptions {
    /// A valid case, whose last pass is the one that was asked for.
    pub fn case(&self) -> Result<Case> {
        let options = &self.layer;
        ensure!(
            !(options.in_place && self.backward),
            "--in-place overwrites the input, which --backward still needs"
        );
        let plain = Case::new(options.kind()?, self.dtype.into(), options.layout(), &self.shape);
        let affine = self.along("--affine-along", &self.affine_along)?;
        let bias = affine.filter(|_| plain.kind.has_mean()).unwrap_or(plain.bias);
        let case = Case {
            eps: options.eps(),
            axes: options.axes.clone(),
            scale_offset: options.scale_offset,
            output_dtype: Some(options.output_dtype(plain.dtype)?),
            addend: if self.with_addend {
                Addend::Whole { dtype: plain.dtype, writes_sum: true }
            } else {
                self.along("--addend-along", &self.addend_along)?
                    .map_or(Addend::None, Addend::Broadcast)
            },
            scale: self.scale.map_or(affine.unwrap_or(plain.scale), Affine::Scalar),
            bias: self.bias.map_or(bias, Affine::Scalar),
            activation: options.activation(),
            residual: self.with_residual,
            running: (plain.kind == Kind::BatchTraining).then(|| options.running()),
            in_place: options.in_place,
            saves_statistics: false,
            ..plain
        };
        case.layer_on_buffers()
            .validate(&case.tensor())
            .map_err(|error| blame(error, "--shape"))?;
        Ok(if self.backward { case.with_backward() } else { case })
    }

    fn along(&self, option: &str, axes: &[usize]) -> Result<Option<Affine>> {
        let rank = self.shape.len();
        for axis in axes {
            ensure!(
                *axis < rank && rank <= 32,
                "{option}: axis {axis} is out of range for a tensor of rank {rank}"
            );
        }
        Ok(axes.iter().map(|axis| 1 << axis).reduce(|all, own| all | own).map(Affine::Along))
    }
}
