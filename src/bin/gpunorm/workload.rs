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
        let case = Case {
            eps: options.eps(),
            axes: options.axes.clone(),
            scale_offset: options.scale_offset,
            output_dtype: Some(options.output_dtype(plain.dtype)?),
            addend: if self.with_addend {
                Addend::Whole { dtype: plain.dtype, writes_sum: true }
            } else {
                Addend::None
            },
            scale: self.scale.map_or(plain.scale, Affine::Scalar),
            bias: self.bias.map_or(plain.bias, Affine::Scalar),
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
}
