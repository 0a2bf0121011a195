//! Keeps the buffers of host calls for the next call.

use std::sync::{Mutex, PoisonError};

use wgpu::BufferUsages as Usages;

use crate::{GpuNorm, Result};

/// The most GPU memory that a host call uses, and that is kept between calls.
pub(crate) const BUDGET: usize = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Storage,
    /// Mapped whenever it is not in flight.
    Upload,
    ReadBack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    purpose: Purpose,
    pub size: usize,
}

impl Request {
    /// Rounds the size up by at most an eighth, so that similar calls share buffers.
    pub fn new(purpose: Purpose, bytes: usize, largest_buffer: u64) -> Self {
        let grain = (bytes.next_power_of_two() / 16).max(256);
        let rounded = bytes.max(1).next_multiple_of(grain);
        Self {
            purpose,
            size: if rounded as u64 <= largest_buffer {
                rounded
            } else {
                bytes.next_multiple_of(16)
            },
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pool {
    /// The least recently used come first.
    idle: Mutex<Vec<(Request, wgpu::Buffer)>>,
}

impl Pool {
    const MOST_BUFFERS: usize = 256;

    /// One buffer for each request.
    pub fn take(&self, gpu: &GpuNorm, requests: &[Request]) -> Result<Vec<wgpu::Buffer>> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let reuse = |request| {
            idle.iter().rposition(|(kept, _)| kept == request).map(|at| idle.remove(at).1)
        };
        let reused: Vec<_> = requests.iter().map(reuse).collect();
        Self::trim(
            &mut idle,
            BUDGET.saturating_sub(requests.iter().map(|request| request.size).sum()),
        );
        drop(idle);
        let create = |Request { purpose, size }| {
            let (label, usage) = match purpose {
                Purpose::Storage => {
                    ("gpunorm storage", Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST)
                }
                Purpose::Upload => ("gpunorm upload", Usages::MAP_WRITE | Usages::COPY_SRC),
                Purpose::ReadBack => ("gpunorm read-back", Usages::MAP_READ | Usages::COPY_DST),
            };
            gpu.new_buffer(label, usage, size, purpose == Purpose::Upload)
        };
        reused
            .into_iter()
            .zip(requests)
            .map(|(buffer, &request)| buffer.map_or_else(|| create(request), Ok))
            .collect()
    }

    pub fn give_back(&self, requests: Vec<Request>, buffers: Vec<wgpu::Buffer>) {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        idle.extend(requests.into_iter().zip(buffers));
        Self::trim(&mut idle, BUDGET);
    }

    fn trim(idle: &mut Vec<(Request, wgpu::Buffer)>, budget: usize) {
        let mut total = 0;
        let kept = idle.iter().rev().take(Self::MOST_BUFFERS).take_while(|(request, _)| {
            total += request.size;
            total <= budget
        });
        let dropped = idle.len() - kept.count();
        idle.drain(..dropped);
    }
}
