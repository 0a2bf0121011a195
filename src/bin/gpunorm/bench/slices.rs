//! Times a case on host slices, on either back end.

use std::cell::RefCell;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use gpunorm::reference::{Outcome, host_micros, parallel_copy};
use gpunorm::wgpu::{self, BufferUsages as Usages};
use gpunorm::{AutoNorm, GpuNorm, Plan};

use super::{Job, Row};

pub fn on_cpu(norm: &AutoNorm, job: &Job) -> Result<Vec<Row>> {
    let Job { case, data, .. } = job;
    // Each tensor counts once, since what comes from the cache cannot be told.
    let operands = case.layer(data).operands(&case.tensor(), case.last_pass())?;
    let bytes: usize =
        operands.iter().filter(|desc| desc.operand.is_tensor()).map(|desc| desc.bytes()).sum();
    let row = Row::on_cpu(bytes as u64, verify(norm, job)?);
    Ok(Row::timed(vec![row], &time(std::slice::from_ref(norm), parallel_copy, job)?))
}

pub fn on_gpu(gpu: &GpuNorm, plans: &[(String, Plan)], job: &Job) -> Result<Vec<Row>> {
    let norms: Vec<_> =
        plans.iter().map(|(_, plan)| AutoNorm::Gpu(gpu.with_choice(plan.choice()))).collect();
    let rows = plans
        .iter()
        .zip(&norms)
        .map(|((asked, plan), norm)| Ok(Row::planned(asked, plan, verify(norm, job)?)));
    let round_trip = RoundTrip::new(gpu, job.case.tensor().buffer_size());
    Ok(Row::timed(
        rows.collect::<Result<_>>()?,
        &time(&norms, |input, output| round_trip.run(input, output), job)?,
    ))
}

fn verify(norm: &AutoNorm, job: &Job) -> Result<f64> {
    job.verify(&pollster::block_on(Outcome::of(job.case, job.data, norm))?)
}

/// Lets another program take turns with this one.
pub fn serve(norm: &AutoNorm, job: &Job) -> Result<()> {
    verify(norm, job)?;
    with_contenders(std::slice::from_ref(norm), parallel_copy, job, |contenders| {
        for line in std::io::stdin().lines() {
            let line = line?;
            let (name, calls) =
                line.split_once(' ').context("--serve: expected a name and a count")?;
            let (call, calls) =
                (&mut contenders[usize::from(name != "copy")], calls.parse::<u32>()?);
            let start = Instant::now();
            (0..calls).for_each(|_| call());
            writeln!(std::io::stdout(), "ok {}", start.elapsed().as_secs_f64())?;
        }
        Ok(())
    })
}

fn time(norms: &[AutoNorm], copy: impl Fn(&[u8], &mut [u8]), job: &Job) -> Result<Vec<f64>> {
    with_contenders(norms, copy, job, |contenders| Ok(host_micros(job.turns, contenders)))
}

/// The contenders are a copy of the input, and then the case's last pass on each back end.
fn with_contenders<R>(
    norms: &[AutoNorm],
    copy: impl Fn(&[u8], &mut [u8]),
    job: &Job,
    work: impl FnOnce(&mut [&mut dyn FnMut()]) -> Result<R>,
) -> Result<R> {
    let Job { case, data, .. } = job;
    let (layer, tensor, aliasing) = (case.layer(data), case.tensor(), case.aliasing());
    let arrays = RefCell::new(Outcome::blank(case, data).into_arrays(case, data));
    let call = |norm: &AutoNorm, pass, operands: &[_]| {
        norm.run_blocking(&layer, &tensor, pass, arrays.borrow_mut().slices(operands, &aliasing))
    };
    let (mut pass, mut operands) = Default::default();
    for each in case.passes() {
        (pass, operands) = (each, layer.operands(&tensor, each)?);
        call(&norms[0], pass, &operands)?;
    }
    // The copy works on the same memory as the layer, so that both find the same in the cache.
    let mut copy = || arrays.borrow_mut().with_input_and_output(&copy);
    let (call, operands) = (&call, &operands[..]);
    let mut layers: Vec<_> = norms
        .iter()
        .map(|norm| move || _ = call(norm, pass, operands).expect("it ran before"))
        .collect();
    let mut contenders: Vec<&mut dyn FnMut()> = vec![&mut copy];
    contenders.extend(layers.iter_mut().map(|call| call as &mut dyn FnMut()));
    work(&mut contenders)
}

/// The GPU's yardstick for slices: an upload, a copy and a read-back, with buffers that are reused.
struct RoundTrip<'a> {
    gpu: &'a GpuNorm,
    buffers: [wgpu::Buffer; 4],
}

impl<'a> RoundTrip<'a> {
    fn new(gpu: &'a GpuNorm, bytes: u64) -> Self {
        let (size, both) = (
            bytes.min(gpu.device().limits().max_buffer_size / 16 * 16),
            Usages::COPY_SRC | Usages::COPY_DST,
        );
        let buffers =
            [Usages::MAP_WRITE | Usages::COPY_SRC, both, both, Usages::MAP_READ | Usages::COPY_DST]
                .map(|usage| {
                    gpu.device().create_buffer(&wgpu::BufferDescriptor {
                        label: None,
                        size,
                        usage,
                        mapped_at_creation: usage.contains(Usages::MAP_WRITE),
                    })
                });
        Self { gpu, buffers }
    }

    fn run(&self, input: &[u8], output: &mut [u8]) {
        let [upload, .., read_back] = &self.buffers;
        let size = upload.size() as usize;
        for (input, output) in input.chunks(size).zip(output.chunks_mut(size)) {
            upload
                .get_mapped_range_mut(..)
                .expect("it is mapped")
                .slice(..input.len())
                .copy_from_slice(input);
            upload.unmap();
            let mut encoder = self.gpu.device().create_command_encoder(&Default::default());
            for pair in self.buffers.windows(2) {
                encoder.copy_buffer_to_buffer(
                    &pair[0],
                    0,
                    &pair[1],
                    0,
                    input.len().next_multiple_of(4) as u64,
                );
            }
            self.gpu.queue().submit([encoder.finish()]);
            upload.map_async(wgpu::MapMode::Write, .., drop);
            read_back.map_async(wgpu::MapMode::Read, .., drop);
            self.gpu
                .device()
                .poll(wgpu::PollType::wait_indefinitely())
                .expect("the device should finish");
            output.copy_from_slice(
                &read_back.get_mapped_range(..).expect("it is mapped")[..input.len()],
            );
            read_back.unmap();
        }
    }
}
