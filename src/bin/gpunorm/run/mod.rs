//! The `run` command.

mod addend;
mod centre;
mod job;
mod results;

use anyhow::{Result, ensure};
use gpunorm::reference::{Arrays, Kind};
use gpunorm::{Aliasing, AutoNorm, DType, Gradients, Operand, OperandDesc, Pass, Strategy};

use self::job::Job;
use crate::device::DeviceOptions;
use crate::files::Output;
use crate::options::{LayerOptions, blame};

/// Each T is FILE.npy or FILE:NAME.
#[derive(clap::Args)]
pub struct Args {
    /// The tensor: FILE.npy, or FILE:NAME in a .safetensors, .npz or .safetensors.index.json file, as is every T below
    #[arg(long, value_name = "T")]
    input: String,
    /// A .npy file for the result, or a .safetensors file for all results
    #[arg(long, value_name = "FILE")]
    output: String,
    /// [C] or [N,C]; for layer, rms and l2, the normalized axes' shape; or the input's shape, with 1 where it does not vary
    #[arg(long, value_name = "T|NUMBER", allow_hyphen_values = true)]
    scale: Option<String>,
    /// Shaped like the scale
    #[arg(long, value_name = "T|NUMBER", allow_hyphen_values = true)]
    bias: Option<String>,
    /// batch: the given mean; with --training, the running one
    #[arg(long, value_name = "T")]
    mean: Option<String>,
    /// batch: the given variance; with --training, the running one
    #[arg(long, value_name = "T")]
    var: Option<String>,
    /// Added before the statistics: shaped like the input, or like the scale
    #[arg(long, value_name = "T")]
    add: Option<String>,
    /// Added after the norm, before the activation
    #[arg(long, value_name = "T")]
    residual: Option<String>,
    /// Integers [N]: valid positions along the first spatial axis
    #[arg(long, value_name = "T")]
    lengths: Option<String>,
    /// Also run the backward pass, from this gradient of the output
    #[arg(long, value_name = "T")]
    grad_output: Option<String>,
    /// The gradient that arrives at the sum of the input and --add
    #[arg(long, value_name = "T")]
    grad_sum: Option<String>,
    #[command(flatten)]
    layer: LayerOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

pub fn run(args: &Args) -> Result<()> {
    let progress = crate::progress_bar(4).with_message("reading");
    let job = Job::new(args)?;
    let output = Output::prepare(&args.output)?;
    if output.is_npy {
        ensure!(
            job.stored.dtype_of(Operand::Output) != DType::BF16,
            "--output: .npy cannot hold bf16; use .safetensors"
        );
        ensure!(
            job.grad_output.is_none(),
            "--output: .npy holds one tensor, which leaves no room for gradients; use .safetensors"
        );
        ensure!(
            job.running.is_none(),
            "--output: .npy holds one tensor, which leaves no room for the new running statistics; use .safetensors"
        );
    }
    let next = |stage: &'static str| {
        progress.inc(1);
        progress.set_message(stage);
    };
    let mut arrays = job.arrays(args.layer.in_place);
    next("opening the device");
    let norm = args.device.open_for_host_memory()?;
    next("normalizing");
    let aliasing = if args.layer.in_place { Aliasing::in_place() } else { Aliasing::default() };
    let ran = job.run(&norm, output.is_npy, &mut arrays, &aliasing);
    let (strategy, operands) = ran.map_err(|error| blame(error, "--input"))?;
    next("writing");
    job.undo_centring(&mut arrays, args.layer.running());
    output.write(
        &job.results(&arrays, &operands),
        &strategy.map_or("cpu".into(), |ran| ran.to_string()),
    )
}

impl Job {
    /// What the passes read, which stays in its file where it can.
    fn arrays(&self, in_place: bool) -> Arrays<'_> {
        let mut arrays = Arrays::default();
        let addend =
            self.addend.as_ref().filter(|addend| addend.is_whole).map(|addend| &addend.file);
        let input = self.centred.is_none().then_some(&self.input);
        let files = [
            (Operand::Input, input),
            (Operand::Residual, self.residual.as_ref()),
            (Operand::Addend, addend.filter(|_| self.centred.is_none())),
            (Operand::GradOutput, self.grad_output.as_ref()),
            (Operand::GradSum, self.grad_sum.as_ref()),
        ];
        for (operand, file) in files {
            let dtype = self.tensor.dtype_of(operand);
            match file.map(|file| (file, file.as_bytes(dtype))) {
                Some((_, Some(bytes))) => arrays.borrow(operand, bytes),
                Some((file, None)) => arrays.insert(operand, &dtype.narrow(&file.to_f32())),
                None => {}
            }
        }
        if let Some(centred) = &self.centred {
            arrays.borrow(Operand::Input, bytemuck::cast_slice(&centred.values));
            if addend.is_some() {
                arrays.insert(Operand::Addend, &vec![0; size_of_val(&centred.values[..])]);
            }
        }
        for (operand, array) in [Operand::RunningMean, Operand::RunningVar]
            .into_iter()
            .zip(self.running.iter().flatten())
        {
            arrays.insert(operand, bytemuck::cast_slice(&array.values));
        }
        if in_place {
            arrays.copy(Operand::Input, Operand::Output);
            if addend.is_some() {
                arrays.copy(Operand::Addend, Operand::Sum);
            }
        }
        arrays
    }

    /// Statistics are saved only for the output file or for the backward pass.
    fn passes(&self, is_npy: bool) -> Vec<Pass> {
        let [scale, bias] = self.affine.each_ref().map(Option::is_some);
        let wanted = Gradients { input: true, residual: self.residual.is_some(), scale, bias };
        let backward = self.grad_output.is_some().then_some(Pass::Backward(wanted));
        let saves =
            self.kind != Kind::Batch && (backward.is_some() || (!is_npy && self.kind.has_mean()));
        [if saves { Pass::ForwardWithStatistics } else { Pass::Forward }]
            .into_iter()
            .chain(backward)
            .collect()
    }

    /// The forward pass's strategy, and the operands of all passes.
    fn run(
        &self,
        norm: &AutoNorm,
        is_npy: bool,
        arrays: &mut Arrays,
        aliasing: &Aliasing,
    ) -> gpunorm::Result<(Option<Strategy>, Vec<OperandDesc>)> {
        let (mut strategy, mut all) = (None, Vec::new());
        for pass in self.passes(is_npy) {
            let has_sum = match pass {
                Pass::Backward(_) => self.grad_sum.is_some(),
                _ => !is_npy && self.addend.as_ref().is_some_and(|addend| addend.is_whole),
            };
            let layer = if has_sum { self.layer.clone().sum() } else { self.layer.clone() };
            let operands = layer.operands(&self.tensor, pass)?;
            arrays.make_room(&operands)?;
            let slices = arrays.slices(&operands, aliasing);
            strategy = strategy.or(norm.run_blocking(&layer, &self.tensor, pass, slices)?);
            all.extend(operands);
        }
        Ok((strategy, all))
    }
}
