//! Runs a case through plan, bind and record, with guard bytes around every array.

use std::collections::BTreeMap;
use std::ops::Range;

use wgpu::BufferUsages as Usages;

use super::{Case, Data, Outcome};
use crate::gpu::Wait;
use crate::{Access, Buffers, Error, GpuNorm, Operand, Plan, Result, TensorDesc};

const GUARD: u8 = 0xa5;

/// Where a case's arrays lie on the GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrangement {
    /// All arrays are in one buffer. Otherwise each has its own.
    pub one_buffer: bool,
    /// A buffer of its own ends with the array's last word.
    pub unpadded: bool,
    /// Parameters are in buffers, not given from the host.
    pub parameters_in_buffers: bool,
    pub lends_scratch: bool,
    /// The input's gradient overwrites the output's, which needs both to have the same strides.
    pub gradient_in_place: bool,
}

/// What the buffers hold, and each array's buffer and bytes.
#[derive(Default)]
struct Images {
    buffers: Vec<Vec<u8>>,
    arrays: BTreeMap<Operand, (usize, Range<usize>)>,
}

impl Images {
    fn add(&mut self, operand: Operand, bytes: &[u8], how: Arrangement) {
        if self.buffers.is_empty() || !how.one_buffer {
            self.buffers.push(Vec::new());
        }
        let index = self.buffers.len() - 1;
        let image = &mut self.buffers[index];
        let start = (image.len() + 1).next_multiple_of(256);
        let padding = if how.unpadded && !how.one_buffer { 0 } else { 16 };
        image.reserve_exact(start + bytes.len() + 20 - image.len());
        image.resize(start, GUARD);
        image.extend(bytes);
        image.resize((image.len() + padding).next_multiple_of(4), GUARD);
        self.arrays.insert(operand, (index, start..start + bytes.len()));
    }
}

/// All of a buffer, once the work that was submitted is done.
pub async fn read_buffer(gpu: &GpuNorm, buffer: &wgpu::Buffer) -> Result<Vec<u8>> {
    gpu.read_back(Operand::Output, buffer.into(), buffer.size() as usize, Wait::SOONEST).await
}

/// Runs the forward pass and any backward pass in one submission, over what `blank` holds. It fails if
/// anything but a result was written.
pub async fn on_buffers(
    gpu: &GpuNorm,
    case: &Case,
    tensor: &TensorDesc,
    data: &Data,
    blank: Outcome,
    how: Arrangement,
) -> Result<Outcome> {
    let layer = if how.parameters_in_buffers { case.layer_on_buffers() } else { case.layer(data) };
    let plans =
        case.passes().map(|pass| gpu.plan(&layer, tensor, pass)).collect::<Result<Vec<_>>>()?;
    let operands = || plans.iter().flat_map(Plan::operands);
    let home = |operand| match operand {
        Operand::Input if case.in_place => Operand::Output,
        Operand::Addend if case.in_place && case.result_len(Operand::Sum) > 0 => Operand::Sum,
        Operand::GradInput if how.gradient_in_place => Operand::GradOutput,
        _ => operand,
    };

    let (mut arrays, mut images) = (blank.into_arrays(case, data), Images::default());
    for operand in operands().map(|desc| home(desc.operand)) {
        if !images.arrays.contains_key(&operand) {
            images.add(operand, arrays.get(operand).unwrap_or_default(), how);
        }
    }
    let lent = how.lends_scratch.then_some(Operand::Scratch);
    let scratch = vec![0xff; plans.iter().map(Plan::scratch_size).max().unwrap_or(0) as usize];
    lent.iter().for_each(|&operand| images.add(operand, &scratch, how));

    let run = || {
        let usage = Usages::STORAGE | Usages::COPY_SRC;
        let buffers =
            images.buffers.iter().map(|image| gpu.filled_buffer("gpunorm check", usage, image));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        for plan in &plans {
            let given = plan.operands().map(|desc| desc.operand).chain(lent).map(|operand| {
                let (index, bytes) = &images.arrays[&home(operand)];
                (operand, buffers[*index].slice(bytes.start as u64..))
            });
            gpu.bind(plan, &Buffers::from_iter(given))?.record(&mut encoder);
        }
        gpu.queue().submit([encoder.finish()]);
        Ok(buffers)
    };
    let buffers = gpu.scoped(run).await?;

    // Taking each result out and putting the old bytes back must leave the buffers as they were.
    let results =
        operands().filter(|desc| desc.access != Access::Read).map(|desc| desc.operand).chain(lent);
    let results: Vec<_> =
        results.map(|operand| (operand, &images.arrays[&home(operand)])).collect();
    for (index, (buffer, before)) in buffers.iter().zip(&images.buffers).enumerate() {
        let mut after = read_buffer(gpu, buffer).await?;
        for (operand, (_, bytes)) in results.iter().filter(|(_, array)| array.0 == index) {
            arrays.insert(*operand, &after[bytes.clone()]);
            after[bytes.clone()].copy_from_slice(&before[bytes.clone()]);
        }
        if after != *before {
            return Err(Error::Device("an input or a guard was written".into()));
        }
    }
    Ok(Outcome::from_arrays(case, &arrays))
}
