//! Runs a case as an app would: plan, bind and record, on a buffer of its own.

use std::error::Error;

use futures_intrusive::channel::shared::oneshot_channel;
use gpunorm::wgpu::{self, BufferUsages};
use gpunorm::{Buffers, GpuNorm, Pass};

use crate::case::{Case, Data, Outcome, from_bytes, to_bytes};

/// What the gaps hold. It is exact in every type.
const FILLER: f32 = -512.0;

/// The input and the output are the halves of one buffer, with `gap` elements after each row.
pub async fn forward(
    gpu: &GpuNorm,
    case: &Case,
    data: &Data,
    gap: usize,
) -> Result<Outcome, Box<dyn Error>> {
    let last = case.shape.len() - 1;
    let (row, mut strides) = (case.shape[last], vec![1; last + 1]);
    for axis in (0..last).rev() {
        let padding = if axis + 1 == last { gap } else { 0 };
        strides[axis] = strides[axis + 1] * case.shape[axis + 1] + padding;
    }
    let span = strides[0] * case.shape[0];
    let mut values = vec![FILLER; 2 * span.next_multiple_of(256)];
    for (padded, input) in values.chunks_mut(row + gap).zip(data.input.chunks(row)) {
        padded[..row].copy_from_slice(input);
    }
    let bytes = to_bytes(case.dtype, &values);
    let half = bytes.len() as u64 / 2;

    let device = gpu.device();
    let new_buffer = |size, usage| {
        let usage = usage | BufferUsages::COPY_DST;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        device.create_buffer(&descriptor)
    };
    let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
    let arena = new_buffer(2 * half, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
    let read_back = new_buffer(half, BufferUsages::MAP_READ);
    gpu.queue().write_buffer(&arena, 0, &bytes);

    let plan = gpu.plan(&case.layer(data), &case.tensor().strides(0, strides), Pass::Forward)?;
    let bound = gpu.bind(&plan, &Buffers::new(arena.slice(..half)).output(arena.slice(half..)))?;
    let mut encoder = device.create_command_encoder(&Default::default());
    bound.record(&mut encoder);
    encoder.copy_buffer_to_buffer(&arena, half, &read_back, 0, half);
    gpu.queue().submit([encoder.finish()]);
    if let Some(error) = scope.pop().await {
        return Err(error.to_string().into());
    }

    let (sender, receiver) = oneshot_channel();
    read_back.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
    receiver.receive().await.ok_or("the map was abandoned")??;
    let values = from_bytes(case.dtype, &read_back.get_mapped_range(..)?);
    let (rows, tail) = values.split_at(span);
    let rows = rows.chunks(row + gap);
    if rows.clone().flat_map(|padded| &padded[row..]).chain(tail).any(|&value| value != FILLER) {
        return Err("an element outside the tensor was written".into());
    }
    let output = rows.flat_map(|padded| &padded[..row]).copied().collect();
    Ok(Outcome { output, ..Outcome::default() })
}
