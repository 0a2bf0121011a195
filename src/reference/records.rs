//! Compares the merging and smoothing of statistics on the GPU with that on the host.

use wgpu::BufferUsages;

use super::exact::compare;
use super::read_buffer;
use crate::{DType, GpuNorm, Moments};

const SETS: usize = 300;
const WEIGHT: f32 = 0.25;

/// Joins several frames to cleared records, in one submission. The worst error is a share of what is allowed.
pub async fn blend_records(gpu: &GpuNorm, smooths: bool) -> Result<f64, String> {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut record = |set: usize| match (rng.u8(..8), rng.u32(1..100_000)) {
        (0, _) => Moments::default(),
        (1, count) if smooths => Moments { count, pivot: 1.0, offset: 0.0, m2: f32::NAN },
        (_, count) => Moments {
            count,
            pivot: 100.0 * set as f32 + rng.f32(),
            offset: rng.f32() - 0.5,
            m2: count as f32 * (0.5 + rng.f32()),
        },
    };
    let frames: [[Moments; SETS]; 5] = std::array::from_fn(|_| std::array::from_fn(&mut record));
    let submit = || {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        let buffer = |records: &[Moments]| {
            gpu.filled_buffer("gpunorm check", usage, bytemuck::cast_slice(records))
        };
        let running = buffer(&[Moments::default(); SETS])?;
        let mut encoder = gpu.device().create_command_encoder(&Default::default());
        for frame in &frames {
            let frame = buffer(frame)?;
            let bound = if smooths {
                gpu.smooth_statistics(&running, &frame, SETS, WEIGHT)
            } else {
                gpu.merge_statistics(&running, &frame, SETS)
            };
            bound?.record(&mut encoder);
        }
        gpu.queue().submit([encoder.finish()]);
        Ok(running)
    };
    let read = async { read_buffer(gpu, &gpu.scoped(submit).await?).await };
    let found: Vec<Moments> =
        bytemuck::pod_collect_to_vec(&read.await.map_err(|error| error.to_string())?);
    let join = |old: Moments, new| {
        if smooths {
            old.smooth(new, WEIGHT)
        } else {
            old.merge(new).expect("the counts are small")
        }
    };
    let wanted: Vec<_> = (0..SETS)
        .map(|set| frames.iter().map(|frame| frame[set]).fold(Moments::default(), join))
        .collect();
    let error = |name, of: &(dyn Fn(Moments, usize) -> f64 + Sync)| {
        let values: Vec<_> = (0..SETS).map(|set| of(found[set], set) as f32).collect();
        compare(name, DType::F32, &values, |set| (of(wanted[set], set), 1.0))
    };
    error("count", &|record, _| record.count.into())?;
    // Rounding a large mean would hide its error.
    let of_mean = error("mean", &|record, set| record.mean() - 100.0 * set as f64)?;
    Ok(of_mean.max(error("var", &|record, _| record.variance())?))
}
