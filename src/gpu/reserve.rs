//! The GPU memory that all plans of a context share, so that a new plan rarely allocates any.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::{Mutex, MutexGuard, PoisonError};

use wgpu::BufferUsages as Usages;

use super::bound::At;
use crate::{Error, GpuNorm, Operand, Plan, Result};

/// A page lives as long as any bind group that uses it, so it is small.
const PAGE_BYTES: u64 = 16 << 10;

/// The layers of a decoder meet each new length one after another, and most are alike.
const RECENT_UPLOADS: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Reserve {
    page: Mutex<Page>,
    /// One buffer serves all layers, because each is done with it before the next starts.
    scratch: Mutex<Option<wgpu::Buffer>>,
}

/// A buffer for uniforms. No part is written twice, because a write lands before the whole of the next
/// submission.
#[derive(Debug, Default)]
struct Page {
    buffer: Option<wgpu::Buffer>,
    taken: u64,
    /// The last uploads of one block to it, each with its offset.
    recent: VecDeque<(Vec<u32>, u64)>,
}

/// The uniform blocks of a plan's steps, and after them those of [`Plan::in_place`].
#[derive(Debug)]
pub(super) struct Uniforms {
    buffer: wgpu::Buffer,
    start: u64,
    stride: u64,
}

impl Uniforms {
    pub fn block(&self, step: usize) -> At<'_> {
        (&self.buffer, self.start + step as u64 * self.stride)
    }
}

impl GpuNorm {
    /// A plan with no steps has none.
    pub(super) fn upload_uniforms(&self, plan: &Plan) -> Result<Option<Uniforms>> {
        let steps = plan.steps.iter().chain(plan.in_place.iter().flat_map(|plan| &plan.steps));
        let blocks = steps.map(|step| bytemuck::cast_slice::<_, u8>(&step.uniform));
        let alignment =
            self.shared.capabilities.limits.min_uniform_buffer_offset_alignment as usize;
        let stride = blocks.clone().map(<[u8]>::len).max().unwrap_or(0).next_multiple_of(alignment);
        let Some(size) = NonZeroU64::new((stride * blocks.clone().count()) as u64) else {
            return Ok(None);
        };

        let mut page = self.page();
        let (buffer, start) = match page.buffer.take() {
            Some(buffer) if page.taken + size.get() <= buffer.size() => (buffer, page.taken),
            _ => {
                let (usage, size) =
                    (Usages::UNIFORM | Usages::COPY_DST, size.get().max(PAGE_BYTES));
                page.recent.clear();
                (self.new_buffer("gpunorm uniforms", usage, size as usize, false)?, 0)
            }
        };
        let mut view =
            self.queue().write_buffer_with(&buffer, start, size).ok_or(Error::DeviceLost)?;
        (page.buffer, page.taken) = (Some(buffer.clone()), start + size.get());
        for (index, block) in blocks.enumerate() {
            view.slice(index * stride..index * stride + block.len()).copy_from_slice(block);
        }
        // Another thread may use the block only once its write is queued.
        drop(view);
        if let [step] = &plan.steps[..] {
            page.recent.truncate(RECENT_UPLOADS - 1);
            page.recent.push_front((step.uniform.clone(), start));
        }
        Ok(Some(Uniforms { buffer, start, stride: stride as u64 }))
    }

    /// The block of a plan with one step, if another plan has just uploaded the same.
    pub(super) fn recent_uniforms(&self, plan: &Plan) -> Option<Uniforms> {
        let ([step], page) = (&plan.steps[..], self.page()) else { return None };
        let &(_, start) = page.recent.iter().find(|(block, _)| *block == step.uniform)?;
        Some(Uniforms { buffer: page.buffer.clone()?, start, stride: 0 })
    }

    fn page(&self) -> MutexGuard<'_, Page> {
        self.shared.reserve.page.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A buffer that is large enough for the plan's scratch, if it has any.
    pub(super) fn reserve_scratch(&self, plan: &Plan) -> Result<Option<wgpu::Buffer>> {
        let bytes = plan.bytes_of(Operand::Scratch);
        if bytes == 0 {
            return Ok(None);
        }
        let mut kept = self.shared.reserve.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        if kept.as_ref().is_none_or(|buffer| buffer.size() < bytes as u64) {
            let size = bytes.next_power_of_two().min(self.shared.capabilities.binding_bytes());
            // A buffer that could not be allocated must not be kept.
            *kept =
                Some(self.guarded(|| {
                    self.new_buffer("gpunorm scratch", Usages::STORAGE, size, false)
                })?);
        }
        Ok(kept.clone())
    }
}
