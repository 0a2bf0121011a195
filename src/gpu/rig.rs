//! Times plans on buffers full of random data.

use std::time::Duration;

use web_time::Instant;
use wgpu::BufferUsages as Usages;

use super::bound::{Bound, BoundDispatch, entry};
use super::faults::Wait;
use crate::operand::OperandMap;
use crate::plan::buffer_type;
use crate::{
    Access, Aliasing, Buffers, Error, GpuNorm, GradientSums, Moments, Operand, OperandDesc, Plan,
    Result, Turns,
};

/// What suits `min_storage_buffer_offset_alignment` on every device.
const ALIGNMENT: u64 = 256;
/// Random data repeats after this many bytes.
const PATTERN_BYTES: usize = 1 << 20;
/// What one workgroup of `shaders/yardstick.wgsl` copies.
const YARDSTICK_BYTES: u64 = 16 << 10;

/// Buffers on which to time the plans of one layer, tensor and pass.
///
/// Calls rotate over several sets of the tensors, to defeat the cache. All sets of a result are parts
/// of one buffer, so wgpu makes each call wait for the one before, as layers in a model do.
///
/// ```
/// # use gpunorm::*;
/// # pollster::block_on(async {
/// let gpu = GpuNorm::request().await?;
/// let tensor = TensorDesc::nchw(DType::F32, [1, 64, 32, 32]);
/// let plan = gpu.plan(&Layer::instance(), &tensor, Pass::Forward)?;
/// let rig = Rig::new(&gpu, &plan, Rig::usual_rotation(&gpu))?;
/// let contenders = [rig.copy()?, rig.bind(&plan, &Aliasing::default())?];
/// let micros = rig.median_micros(&contenders, Turns::rounds(3)).await?;
/// println!("{:.2} copies", micros[1] / micros[0]);
/// # Ok::<(), Error>(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Rig {
    gpu: GpuNorm,
    sets: u64,
    /// Each operand's buffer, and the bytes from one set of it to the next.
    buffers: OperandMap<(wgpu::Buffer, u64)>,
    input_size: u64,
    /// Timestamps, and where they are resolved to.
    queries: Option<(wgpu::QuerySet, wgpu::Buffer)>,
}

impl Rig {
    /// Bytes to rotate over: more than the cache of that class of device. A software adapter is bound
    /// by its arithmetic, and gets none.
    pub fn usual_rotation(gpu: &GpuNorm) -> u64 {
        match gpu.device().adapter_info().device_type {
            wgpu::DeviceType::DiscreteGpu => 400_000_000,
            wgpu::DeviceType::Cpu => 0,
            _ => 64_000_000,
        }
    }

    /// Allocates the plan's operands, with as many sets of its tensors as take about `rotation` bytes.
    /// There is at least one set, and at most 256.
    ///
    /// # Errors
    /// [`Error::TooLarge`] if a tensor is past the largest buffer, or an error of the device.
    pub fn new(gpu: &GpuNorm, plan: &Plan, rotation: u64) -> Result<Self> {
        if let Some(desc) = plan.operands().find(|desc| desc.texture_format().is_some()) {
            let reason =
                "is a texture, but plans are timed on buffers; describe it as `TensorDesc::pixels`";
            return Err(Error::Unsupported { operand: desc.operand, reason });
        }
        let size_of = |desc: &OperandDesc| (desc.bytes().max(1) as u64).next_multiple_of(ALIGNMENT);
        let tensors = || plan.operands().filter(|desc| desc.operand.is_tensor()).map(size_of);
        let fitting = gpu.device().limits().max_buffer_size / tensors().max().unwrap_or(1);
        if fitting == 0 {
            return Err(Error::TooLarge("the tensor is past the device's largest buffer"));
        }
        let sets = rotation.div_ceil(tensors().sum()).min(fitting).clamp(1, 256);
        gpu.guarded(|| {
            let mut buffers = OperandMap::default();
            for desc in plan.operands() {
                let stride = if desc.operand.is_tensor() { size_of(desc) } else { 0 };
                let size = (size_of(desc) + stride * (sets - 1)) as usize;
                let usage = Usages::STORAGE | Usages::COPY_DST;
                let buffer = gpu.new_buffer("gpunorm rig", usage, size, false)?;
                if desc.access != Access::Write {
                    fill(gpu, &buffer, &pattern(plan, desc, size))?;
                }
                buffers.insert(desc.operand, (buffer, stride));
            }
            let input_size = plan.buffer_size(Operand::Input).unwrap_or(0);
            Ok(Self { gpu: gpu.clone(), sets, buffers, input_size, queries: queries(gpu)? })
        })
    }

    /// A plan, bound to each set. Of the aliasing, only which operands are one array counts.
    ///
    /// # Errors
    /// As for [`GpuNorm::bind`].
    pub fn bind(&self, plan: &Plan, aliasing: &Aliasing) -> Result<Vec<Bound>> {
        let prepared = self.gpu.prepare(plan.clone())?;
        let bind = |set| {
            let each = self.buffers.iter().map(|(operand, own)| {
                let (buffer, stride) = self.buffers.get(aliasing.array_of(operand)).unwrap_or(own);
                (operand, buffer.slice(set * stride..))
            });
            prepared.bind(&Buffers::from_iter(each))
        };
        (0..self.sets).map(bind).collect()
    }

    /// The yardstick, for each set: a kernel that copies the input.
    ///
    /// # Errors
    /// An error of the device.
    pub fn copy(&self) -> Result<Vec<Bound>> {
        let (gpu, (input, stride)) =
            (&self.gpu, self.buffers.values().next().ok_or(Error::Missing(Operand::Input))?);
        let storage = |index| {
            (index, buffer_type(wgpu::BufferBindingType::Storage { read_only: index == 0 }))
        };
        let source = include_str!("../../shaders/yardstick.wgsl");
        let pipeline = gpu.new_pipeline("yardstick", source, [0, 1].map(storage))?;
        let window =
            gpu.shared.capabilities.binding_bytes().min(256 << 20) as u64 / ALIGNMENT * ALIGNMENT;
        gpu.guarded(|| {
            let output =
                gpu.new_buffer("gpunorm rig", Usages::STORAGE, input.size() as usize, false)?;
            let dispatch = |set: u64, start: u64| {
                let (offset, size) = (set * stride + start, window.min(self.input_size - start));
                let entries = &[entry(0, (input, offset), size), entry(1, (&output, offset), size)];
                let descriptor =
                    wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries };
                let (bind_group, workgroups) =
                    (gpu.device().create_bind_group(&descriptor), size.div_ceil(YARDSTICK_BYTES));
                BoundDispatch {
                    pipeline: pipeline.clone(),
                    bind_group,
                    grid: [workgroups as u32, 1, 1],
                }
            };
            let starts = (0..self.input_size).step_by(window as usize);
            let bind = |set| Bound {
                dispatches: starts.clone().map(|start| dispatch(set, start)).collect(),
            };
            Ok((0..self.sets).map(bind).collect())
        })
    }

    /// The microseconds per call of each contender from [`bind`](Self::bind) or [`copy`](Self::copy).
    ///
    /// # Errors
    /// An error of the device.
    pub async fn median_micros(&self, contenders: &[Vec<Bound>], turns: Turns) -> Result<Vec<f64>> {
        // A short burst must not start on a set that the one before left in the cache.
        let mut made = 0;
        let time = async |index: usize, calls: usize| {
            let sets = contenders[index].iter().cycle().skip(made % self.sets as usize);
            made += calls;
            self.time(|pass| sets.take(calls).for_each(|bound| bound.record_in_pass(pass))).await
        };
        turns.median_micros(contenders.len(), time).await
    }

    /// How long one compute pass takes: by timestamps on a hardware GPU that has them, and otherwise by
    /// the host's clock. Except in a browser, this blocks the thread.
    ///
    /// # Errors
    /// An error of the device.
    pub async fn time(&self, record: impl FnOnce(&mut wgpu::ComputePass<'_>)) -> Result<Duration> {
        let (gpu, label) = (&self.gpu, Some("gpunorm rig"));
        let submit = || {
            let timestamp_writes =
                self.queries.as_ref().map(|(query_set, _)| wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: Some(0),
                    end_of_pass_write_index: Some(1),
                });
            let mut encoder =
                gpu.device().create_command_encoder(&wgpu::CommandEncoderDescriptor { label });
            record(
                &mut encoder
                    .begin_compute_pass(&wgpu::ComputePassDescriptor { label, timestamp_writes }),
            );
            if let Some((query_set, ticks)) = &self.queries {
                encoder.resolve_query_set(query_set, 0..2, ticks, 0);
            }
            let (commands, start) = (encoder.finish(), Instant::now());
            Ok((gpu.queue().submit([commands]), start))
        };
        let (submitted, start) = gpu.scoped(submit).await?;
        gpu.finish(submitted).await?;
        let on_host = start.elapsed();
        let Some((_, ticks)) = &self.queries else { return Ok(on_host) };
        let ticks: Vec<u64> =
            gpu.read_back(Operand::Scratch, ticks.into(), 2, Wait::SOONEST).await?;
        let nanos = ticks[1].saturating_sub(ticks[0]) as f64
            * f64::from(gpu.queue().get_timestamp_period());
        // Some drivers offer timestamps and write none.
        Ok(if nanos > 0.0 { Duration::from_nanos(nanos as u64) } else { on_host })
    }
}

fn queries(gpu: &GpuNorm) -> Result<Option<(wgpu::QuerySet, wgpu::Buffer)>> {
    let device = gpu.device();
    if !device.features().contains(wgpu::Features::TIMESTAMP_QUERY)
        || device.adapter_info().device_type == wgpu::DeviceType::Cpu
    {
        return Ok(None);
    }
    let (label, ty) = ("gpunorm timestamps", wgpu::QueryType::Timestamp);
    let ticks = gpu.new_buffer(label, Usages::QUERY_RESOLVE | Usages::COPY_SRC, 16, false)?;
    Ok(Some((
        device.create_query_set(&wgpu::QuerySetDescriptor { label: Some(label), ty, count: 2 }),
        ticks,
    )))
}

/// Contents that keep an operand's results finite, so that kernels take their usual path.
fn pattern(plan: &Plan, desc: &OperandDesc, size: usize) -> Vec<u8> {
    let valid = plan.problem.valid_counts();
    let count =
        |set| valid.as_ref().map_or(plan.problem.geometry.set_len(), |valid| valid(set)) as u32;
    let sets = 0..desc.view.extent.max(1);
    let mut random = fastrand::Rng::with_seed(desc.operand as u64);
    match (desc.dtype, desc.operand) {
        (Some(dtype), _) => {
            let len = size.min(PATTERN_BYTES) / dtype.size();
            dtype.narrow(&(0..len).map(|_| 0.5 + random.f32()).collect::<Vec<_>>())
        }
        (None, Operand::Lengths) => vec![0xff; size],
        (None, Operand::Statistics | Operand::Scale | Operand::Bias) => {
            let record = |set| Moments {
                count: count(set),
                pivot: 1.0,
                offset: 0.0,
                m2: count(set) as f32 / 12.0,
            };
            bytemuck::cast_slice(&sets.map(record).collect::<Vec<_>>()).into()
        }
        (None, _) => {
            let record = |set| GradientSums::new(count(set), 1.0, 1.0);
            bytemuck::cast_slice(&sets.map(record).collect::<Vec<_>>()).into()
        }
    }
}

fn fill(gpu: &GpuNorm, buffer: &wgpu::Buffer, pattern: &[u8]) -> Result<()> {
    let source = gpu.filled_buffer("gpunorm rig", Usages::COPY_SRC, pattern)?;
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    for start in (0..buffer.size()).step_by(pattern.len()) {
        encoder.copy_buffer_to_buffer(
            &source,
            0,
            buffer,
            start,
            source.size().min(buffer.size() - start),
        );
    }
    gpu.queue().submit([encoder.finish()]);
    Ok(())
}
