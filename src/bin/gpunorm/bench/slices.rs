//! Times a case on host slices, on either back end.

use std::cell::RefCell;

use anyhow::Result;
use gpunorm::wgpu::{self, BufferUsages as Usages};
use gpunorm::{AutoNorm, Element, GpuNorm, Pass};

use super::timing::{medians, on_host, parallel_copy};
use super::{Row, Settings};
use crate::case::{Case, Data, Outcome, Typed};

pub fn measure<T: Element>(
    norms: &[AutoNorm],
    case: &Case,
    data: &Data,
    settings: &Settings,
) -> Result<Vec<Row>> {
    let (layer, tensor) = (case.layer(data), case.tensor());
    let call = |norm: &AutoNorm, typed: &mut Typed<T>, backward: bool, save_statistics: bool| {
        let (pass, slices) =
            if backward { typed.backward(case) } else { typed.forward(case, save_statistics) };
        norm.run_blocking(&layer, &tensor, pass, slices)
    };
    let fresh = || Typed::<T>::new(Outcome::blank(case, data), data);
    let backward = case.backward.is_some();
    let mut rows = Vec::new();
    for norm in norms {
        let mut typed = fresh();
        let mut ran = call(norm, &mut typed, false, true)?;
        if backward {
            ran = call(norm, &mut typed, true, false)?;
        }
        let error = settings.reference.verify(&typed.into_outcome()).map_err(super::wrong)?;
        rows.push(match norm {
            AutoNorm::Gpu(gpu) => {
                let plan =
                    gpu.plan(&layer, &tensor, case.backward.map_or(Pass::Forward, Pass::Backward))?;
                Row {
                    strategy: ran.unwrap_or_default().to_string(),
                    ..Row::planned(gpu.target().strategy, &plan, error)
                }
            }
            AutoNorm::Cpu(_) => Row::on_cpu(case, error),
        });
    }

    let typed = RefCell::new(fresh());
    call(&norms[0], &mut typed.borrow_mut(), false, true)?;
    let round_trip = if let AutoNorm::Gpu(gpu) = &norms[0] {
        Some(RoundTrip::new(gpu, tensor.buffer_size()))
    } else {
        None
    };
    let mut timers = vec![on_host(|| {
        let Typed { sources: [input, ..], results: [output, ..], .. } = &mut *typed.borrow_mut();
        let (input, output) = (bytemuck::cast_slice(input), bytemuck::cast_slice_mut(output));
        match &round_trip {
            Some(round_trip) => round_trip.run(input, output),
            None => parallel_copy(input, output),
        }
    })];
    let (call, typed) = (&call, &typed);
    timers.extend(norms.iter().map(|norm| {
        on_host(move || {
            _ = call(norm, &mut typed.borrow_mut(), backward, false).expect("it ran before")
        })
    }));
    Ok(Row::timed(rows, &medians(&mut timers, settings.rounds)))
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
