//! Times a case on GPU buffers.
//!
//! Calls rotate over enough copies of the tensors to defeat the cache. All outputs are parts of one
//! buffer, so wgpu makes each call wait for the one before, as layers in a model do.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpunorm::wgpu::{self, BufferUsages as Usages};
use gpunorm::{Bound, Buffers, DType, GpuNorm, Pass, Plan};

use super::read_back::read_buffer;
use crate::case::{Case, Data, Kind, Outcome, Reference, from_bytes, to_bytes};

/// Records one call on the given copy of the tensors.
pub type Recorder = Box<dyn Fn(&mut wgpu::ComputePass<'_>, usize)>;

pub struct Rig<'a> {
    gpu: GpuNorm,
    case: &'a Case,
    data: &'a Data,
    copies: usize,
    /// The input, the residual and the output's gradient.
    sources: [wgpu::Buffer; 3],
    /// The output or the input's gradient, and the residual's gradient.
    results: [wgpu::Buffer; 2],
    /// The statistics, the running mean and variance, and the gradients of scale and bias.
    small: [wgpu::Buffer; 5],
}

pub fn is_software(gpu: &GpuNorm) -> bool {
    gpu.device().adapter_info().device_type == wgpu::DeviceType::Cpu
}

fn stride(case: &Case) -> u64 {
    case.tensor().buffer_size().next_multiple_of(256)
}

impl<'a> Rig<'a> {
    /// The inputs and outputs together take about `rotation` bytes, or one of each if that is more.
    pub fn new(gpu: &GpuNorm, case: &'a Case, data: &'a Data, rotation: u64) -> Result<Self> {
        let largest = gpu.device().limits().max_buffer_size;
        ensure!(
            stride(case) <= largest,
            "the tensor is past the device's largest buffer, of {} MiB",
            largest >> 20
        );
        let copies =
            (rotation / 2).div_ceil(stride(case)).min(largest / stride(case)).clamp(1, 256);
        let buffer = |size: u64| {
            let usage = Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST;
            gpu.device().create_buffer(&wgpu::BufferDescriptor {
                label: Some("bench"),
                size: size.max(16),
                usage,
                mapped_at_creation: false,
            })
        };
        let tensor = |used: bool| buffer(if used { copies * stride(case) } else { 0 });
        let sets: usize = case.shapes().statistics.iter().product();
        let rig = Self {
            gpu: gpu.clone(),
            case,
            data,
            copies: copies as usize,
            sources: [true, case.residual, case.backward.is_some()].map(tensor),
            results: [true, case.residual && case.backward.is_some()].map(tensor),
            small: [4 * sets, data.mean.len(), data.var.len(), data.scale.len(), data.bias.len()]
                .map(|words| buffer(4 * words as u64)),
        };
        for (buffer, values) in
            rig.sources.iter().zip([&data.input, &data.residual, &data.grad_output])
        {
            rig.upload(buffer, values, rig.copies);
        }
        Ok(rig)
    }

    fn upload(&self, buffer: &wgpu::Buffer, values: &[f32], copies: usize) {
        let mut bytes = to_bytes(self.case.dtype, values);
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        for copy in (0..copies as u64).filter(|_| !bytes.is_empty()) {
            self.gpu.queue().write_buffer(buffer, copy * stride(self.case), &bytes);
        }
    }

    fn part<'b>(&self, buffer: &'b wgpu::Buffer, copy: usize) -> wgpu::BufferSlice<'b> {
        buffer.slice(copy as u64 * stride(self.case)..)
    }

    fn bind(&self, gpu: &GpuNorm, plan: &Plan, pass: Pass, copy: usize) -> gpunorm::Result<Bound> {
        let (case, [statistics, mean, var, grad_scale, grad_bias]) = (self.case, &self.small);
        let part = |buffer| self.part(buffer, copy);
        let mut buffers =
            Buffers::new(part(if case.in_place { &self.results[0] } else { &self.sources[0] }));
        buffers = if case.residual { buffers.residual(part(&self.sources[1])) } else { buffers };
        buffers = if pass == Pass::Forward || case.kind == Kind::Batch {
            buffers
        } else {
            buffers.statistics(statistics)
        };
        if let Pass::Backward(wanted) = pass {
            buffers =
                buffers.grad_output(part(&self.sources[2])).grad_input(part(&self.results[0]));
            buffers = if wanted.residual {
                buffers.grad_residual(part(&self.results[1]))
            } else {
                buffers
            };
            buffers = if wanted.scale { buffers.grad_scale(grad_scale) } else { buffers };
            buffers = if wanted.bias { buffers.grad_bias(grad_bias) } else { buffers };
        } else {
            buffers = buffers.output(part(&self.results[0]));
            buffers = if case.running.is_some() { buffers.running(mean, var) } else { buffers };
        }
        gpu.bind(plan, &buffers)
    }

    /// The case's backward pass if it has one, otherwise its forward pass.
    pub fn layer(&self, strategy: gpunorm::Strategy) -> gpunorm::Result<(Plan, Recorder)> {
        let (gpu, layer, tensor) =
            (self.gpu.with_strategy(strategy), self.case.layer(self.data), self.case.tensor());
        if self.case.backward.is_some() && self.case.kind != Kind::Batch {
            let pass = Pass::ForwardWithStatistics;
            let forward = self.bind(&gpu, &gpu.plan(&layer, &tensor, pass)?, pass, 0)?;
            let recorder: Recorder = Box::new(move |pass, _| forward.record_in_pass(pass));
            self.time(&recorder, 1);
        }
        let pass = self.case.backward.map_or(Pass::Forward, Pass::Backward);
        let plan = gpu.plan(&layer, &tensor, pass)?;
        let bound = (0..self.copies)
            .map(|copy| self.bind(&gpu, &plan, pass, copy))
            .collect::<Result<Vec<_>, _>>()?;
        Ok((plan, Box::new(move |pass, copy| bound[copy].record_in_pass(pass))))
    }

    pub fn copy(&self) -> Recorder {
        let most =
            self.gpu.device().limits().max_storage_buffer_binding_size.min(512 << 20) / 256 * 256;
        self.kernel(include_str!("copy.wgsl"), most, |bytes| bytes.div_ceil(16 * 1024) as u32)
    }

    /// A shader from the input at binding 0 to the output at binding 1, run on `window` bytes at a
    /// time.
    pub fn kernel(&self, source: &str, window: u64, workgroups: impl Fn(u64) -> u32) -> Recorder {
        let (device, total) = (self.gpu.device(), self.case.tensor().buffer_size());
        let module = device.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(source.into()),
        });
        let descriptor = wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &module,
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        };
        let pipeline = device.create_compute_pipeline(&descriptor);
        let bind = |copy: usize, start: u64| {
            let (offset, size) =
                (copy as u64 * stride(self.case) + start, window.min(total - start));
            let entry = |binding, buffer| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size: size.try_into().ok(),
                }),
            };
            let entries = [entry(0, &self.sources[0]), entry(1, &self.results[0])];
            (
                device.create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.get_bind_group_layout(0),
                    entries: &entries,
                }),
                workgroups(size),
            )
        };
        let groups: Vec<Vec<_>> = (0..self.copies)
            .map(|copy| {
                (0..total).step_by(window as usize).map(|start| bind(copy, start)).collect()
            })
            .collect();
        Box::new(move |pass, copy| {
            for (group, workgroups) in &groups[copy] {
                pass.set_pipeline(&pipeline);
                pass.set_bind_group(0, group, &[]);
                pass.dispatch_workgroups(*workgroups, 1, 1);
            }
        })
    }

    /// How long `calls` calls take in one submission: by timestamps, or else by the host's clock.
    pub fn time(&self, recorder: &Recorder, calls: usize) -> Duration {
        let (device, queue) = (self.gpu.device(), self.gpu.queue());
        let queries = (device.features().contains(wgpu::Features::TIMESTAMP_QUERY)
            && !is_software(&self.gpu))
        .then(|| {
            device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count: 2,
            })
        });
        let timestamp_writes = queries.as_ref().map(|query_set| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        });
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder
            .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        (0..calls).for_each(|call| recorder(&mut pass, call % self.copies));
        drop(pass);
        let ticks = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 16,
            usage: Usages::QUERY_RESOLVE | Usages::COPY_SRC,
            mapped_at_creation: false,
        });
        queries.iter().for_each(|queries| encoder.resolve_query_set(queries, 0..2, &ticks, 0));
        let commands = encoder.finish();
        let start = Instant::now();
        queue.submit([commands]);
        let ticks: [u64; 2] = bytemuck::pod_read_unaligned(&read_buffer(&self.gpu, &ticks, 16));
        match ticks[1].saturating_sub(ticks[0]) {
            0 => start.elapsed(),
            ticks => Duration::from_nanos(
                (ticks as f64 * f64::from(queue.get_timestamp_period())) as u64,
            ),
        }
    }

    /// Runs one call on fresh data, and checks the output or the gradients.
    pub fn verify(&self, recorder: &Recorder, reference: &Reference) -> Result<f64, String> {
        let start = if self.case.backward.is_some() { "grad_" } else { "output" };
        reference.verify_only(&self.outcome(recorder), |name| name.starts_with(start))
    }

    fn outcome(&self, recorder: &Recorder) -> Outcome {
        let case = self.case;
        let start =
            if case.in_place { self.data.input.clone() } else { vec![f32::NAN; case.elements()] };
        self.upload(&self.results[0], &start, if case.in_place { self.copies } else { 1 });
        self.time(recorder, 1);
        let read = |wanted: bool, buffer, dtype: DType, len: usize| {
            from_bytes(
                dtype,
                &read_buffer(&self.gpu, buffer, if wanted { len * dtype.size() } else { 0 }),
            )
        };
        let tensor = |wanted, buffer| read(wanted, buffer, case.dtype, case.elements());
        let wanted = case.backward.unwrap_or_default();
        Outcome {
            output: tensor(case.backward.is_none(), &self.results[0]),
            grad_input: tensor(wanted.input, &self.results[0]),
            grad_residual: tensor(wanted.residual, &self.results[1]),
            grad_scale: read(wanted.scale, &self.small[3], DType::F32, self.data.scale.len()),
            grad_bias: read(wanted.bias, &self.small[4], DType::F32, self.data.bias.len()),
            ..Outcome::default()
        }
    }
}
