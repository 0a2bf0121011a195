//! Runs a plan on host memory, streaming the tensors through a bounded amount of GPU memory.
//!
//! The plan has small pieces, and its dispatches are grouped into one submission per piece. Two pairs of
//! staging buffers take turns, so the host fills and drains one while the GPU works on the other.
//! Pieces that are read twice stay on the GPU in between, as far as the budget allows.

use std::ops::Range;

use super::bound::{Bound, Compiled, entry};
use super::faults::{Mapping, Wait};
use super::pool::{BUDGET, Purpose, Request};
use super::reserve::Uniforms;
use crate::Access;
use crate::host_arrays::HostArrays;
use crate::operand::OperandMap;
use crate::plan::{Array, Plan, Step, VECTOR_BYTES, Window};
use crate::problem::Problem;
use crate::{Aliasing, Binding, Error, GpuNorm, Operand, Result};

/// Small enough to overlap transfers with work, and large enough to hide the cost of a submission.
pub(crate) const PIECE_BYTES: usize = 8 << 20;

/// A window on its way to or from the GPU.
struct Transfer {
    window: Window,
    /// Which of the stream's buffers holds it on the GPU.
    buffer: usize,
    /// Where it lies in the staging buffer.
    staged: Range<usize>,
}

#[derive(Default)]
struct Submission {
    dispatches: Range<usize>,
    /// One window per operand, with the buffer that holds it.
    windows: Vec<(Window, usize)>,
    uploads: Vec<Transfer>,
    downloads: Vec<Transfer>,
}

fn staged_len(transfers: &[Transfer]) -> usize {
    transfers.last().map_or(0, |last| last.staged.end)
}

/// The submissions of a plan, and the buffers that they need.
struct Itinerary {
    submissions: Vec<Submission>,
    requests: Vec<Request>,
}

const SCRATCH: usize = 0;
const CONSTANTS: usize = 1;

/// The caller's arrays that a dispatch binds, each with whether it writes that.
fn windows_of(dispatch: &Step) -> impl Iterator<Item = (bool, &Window)> {
    dispatch.operands().filter_map(|(access, array)| match array {
        Array::Operand(window) => Some((access.written, window)),
        _ => None,
    })
}

impl Itinerary {
    fn group_dispatches(plan: &Plan) -> Vec<Submission> {
        let mut submissions: Vec<Submission> = Vec::new();
        for (index, dispatch) in plan.steps.iter().enumerate() {
            let clashes = |(held, _): &(Window, usize)| {
                windows_of(dispatch)
                    .any(|(_, window)| window.operand == held.operand && window != held)
            };
            if submissions.last().is_none_or(|last| last.windows.iter().any(clashes)) {
                submissions.push(Submission { dispatches: index..index, ..Submission::default() });
            }
            let last = submissions.len() - 1;
            let submission = &mut submissions[last];
            submission.dispatches.end += 1;
            for (_, window) in windows_of(dispatch) {
                if submission.windows.iter().all(|(held, _)| held != window) {
                    submission.windows.push((window.clone(), 0));
                }
            }
        }
        submissions
    }

    fn new(plan: &Plan) -> Result<Self> {
        let request =
            |purpose, bytes| Request::new(purpose, bytes, plan.target.limits.max_buffer_size);
        let padded = |window: &Window| window.bytes.len().next_multiple_of(VECTOR_BYTES);
        let mut submissions = Self::group_dispatches(plan);

        let mut requests = vec![
            request(Purpose::Storage, plan.bytes_of(Operand::Scratch)),
            request(Purpose::Storage, plan.bytes_of(Operand::Constants)),
        ];

        // Each operand has a ring of buffers, each as large as its largest window.
        let mut rings = OperandMap::<Ring>::default();
        let (mut fixed, mut per_slot) =
            (requests.iter().map(|request| request.size).sum::<usize>(), 0);
        for (operand, need) in plan.problem.needs.iter() {
            let windows = submissions.iter().flat_map(|submission| &submission.windows);
            let Some(bytes) = windows
                .filter(|(window, _)| window.operand == operand)
                .map(|(window, _)| padded(window))
                .max()
            else {
                continue;
            };
            let slot = request(Purpose::Storage, bytes);
            // The window also passes through the staging buffers.
            fixed += slot.size * if need.access == Access::Update { 6 } else { 4 };
            per_slot += if need.access == Access::Read { slot.size } else { 0 };
            rings.insert(operand, Ring { slot, held: Vec::new() });
        }
        let spare = BUDGET.checked_sub(fixed).ok_or(Error::TooLarge(
            "the parameters and statistics of a call on slices must fit 512 MiB",
        ))?;
        let slots = plan.cluster_len.min(1 + spare / per_slot.max(1));

        for Submission { dispatches, windows, uploads, downloads } in &mut submissions {
            for (window, buffer) in windows {
                let access = plan.problem.need(window.operand).access;
                let ring = rings.get_mut(window.operand).expect("every window has a ring");
                let was_held;
                (*buffer, was_held) = ring.hold(
                    window,
                    if access == Access::Read { slots } else { 1 },
                    &mut requests,
                );
                let written = plan.steps[dispatches.clone()]
                    .iter()
                    .any(|dispatch| windows_of(dispatch).any(|bound| bound == (true, window)));
                for (transfers, needed) in [
                    (&mut *uploads, access != Access::Write && !was_held),
                    (&mut *downloads, written),
                ] {
                    if needed {
                        let start = staged_len(transfers);
                        transfers.push(Transfer {
                            window: window.clone(),
                            buffer: *buffer,
                            staged: start..start + padded(window),
                        });
                    }
                }
            }
        }
        let most = |len: fn(&Submission) -> usize| submissions.iter().map(len).max().unwrap_or(0);
        for _ in 0..submissions.len().min(2) {
            requests
                .push(request(Purpose::Upload, most(|submission| staged_len(&submission.uploads))));
            requests.push(request(
                Purpose::ReadBack,
                most(|submission| staged_len(&submission.downloads)),
            ));
        }
        Ok(Self { submissions, requests })
    }

    /// The upload and read-back buffers of a submission.
    fn staging<'a>(
        &self,
        buffers: &'a [wgpu::Buffer],
        index: usize,
    ) -> (&'a wgpu::Buffer, &'a wgpu::Buffer) {
        let at = buffers.len() - 2 - index % 2 * 2;
        (&buffers[at], &buffers[at + 1])
    }
}

/// The windows of one operand that are on the GPU, oldest first, each with its buffer.
struct Ring {
    slot: Request,
    held: Vec<(Window, usize)>,
}

impl Ring {
    /// The buffer for a window, and whether the window is already in it.
    fn hold(
        &mut self,
        window: &Window,
        slots: usize,
        requests: &mut Vec<Request>,
    ) -> (usize, bool) {
        if let Some(&(_, buffer)) = self.held.iter().find(|(held, _)| held == window) {
            return (buffer, true);
        }
        let buffer = if self.held.len() < slots {
            requests.push(self.slot);
            requests.len() - 1
        } else {
            self.held.remove(0).1
        };
        self.held.push((window.clone(), buffer));
        (buffer, false)
    }
}

impl Transfer {
    /// Pairs of a place in the staging buffer and the bytes of the caller's slice that belong there.
    /// The GPU's copy of a tensor is dense, whatever strides the caller's has.
    fn contiguous_parts<'a>(
        &'a self,
        host: &'a Problem,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let Window { operand, elements, bytes } = &self.window;
        let need = host.need(*operand);
        let size = need.element_size();
        let first = self.staged.start + elements.start * size - bytes.start;
        let gathered = operand
            .is_tensor()
            .then(|| need.view.contiguous_parts(&need.stored(&host.geometry), elements.clone()));
        let as_it_lies = gathered.is_none().then(|| (0, elements.clone()));
        gathered.into_iter().flatten().chain(as_it_lies).map(move |(distance, part)| {
            let start = first + distance * size;
            (start..start + part.len() * size, part.start * size..part.end * size)
        })
    }
}

struct InFlight {
    index: usize,
    submitted: wgpu::SubmissionIndex,
    maps: [Mapping; 2],
}

impl GpuNorm {
    /// Runs a dense `plan` on `arrays`, which `host` describes.
    pub(crate) async fn stream(
        &self,
        plan: &Plan,
        host: &Problem,
        arrays: &mut HostArrays<'_>,
        wait: Wait,
    ) -> Result<()> {
        let itinerary = Itinerary::new(plan)?;
        let prepare = || {
            let buffers = self.shared.pool.take(self, &itinerary.requests)?;
            self.queue().write_buffer(&buffers[CONSTANTS], 0, &plan.constants());
            Ok((buffers, self.upload_uniforms(plan)?))
        };
        let (buffers, Some(uniforms)) = self.scoped(prepare).await? else { return Ok(()) };

        let mut in_flight: Option<InFlight> = None;
        for index in 0..=itinerary.submissions.len() {
            let mut next = None;
            if index < itinerary.submissions.len() {
                next = Some(
                    self.scoped(|| {
                        self.submit(plan, host, arrays, &itinerary, (&buffers, &uniforms), index)
                    })
                    .await?,
                );
            }
            let Some(InFlight { index, submitted, maps }) = std::mem::replace(&mut in_flight, next)
            else {
                continue;
            };
            self.drive(submitted, wait).await?;
            for map in maps {
                map.finish().await?;
            }
            let (_, read_back) = itinerary.staging(&buffers, index);
            self.scoped(|| download(&itinerary.submissions[index], read_back, host, arrays))
                .await?;
        }
        self.shared.pool.give_back(itinerary.requests, buffers);
        Ok(())
    }

    fn submit(
        &self,
        plan: &Plan,
        host: &Problem,
        arrays: &HostArrays<'_>,
        itinerary: &Itinerary,
        (buffers, uniforms): (&[wgpu::Buffer], &Uniforms),
        index: usize,
    ) -> Result<InFlight> {
        let Submission { dispatches, windows, uploads, downloads } = &itinerary.submissions[index];
        let (upload, read_back) = itinerary.staging(buffers, index);
        let mut encoder = self
            .device()
            .create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("gpunorm") });

        let mut view = upload
            .get_mapped_range_mut(..staged_len(uploads).max(VECTOR_BYTES) as u64)
            .map_err(|_| Error::DeviceLost)?;
        for transfer in uploads {
            let source = arrays.bytes(transfer.window.operand);
            for (staged, part) in transfer.contiguous_parts(host) {
                view.slice(staged).copy_from_slice(&source[part]);
            }
            let staged = &transfer.staged;
            encoder.copy_buffer_to_buffer(
                upload,
                staged.start as u64,
                &buffers[transfer.buffer],
                0,
                staged.len() as u64,
            );
        }
        drop(view);
        upload.unmap();

        // Each window starts its own buffer.
        let locate = |binding: &Binding| {
            let held = windows.iter().find(|(window, _)| window.operand == binding.operand);
            let other = if binding.operand == Operand::Scratch { SCRATCH } else { CONSTANTS };
            entry(
                binding.index,
                (&buffers[held.map_or(other, |&(_, buffer)| buffer)], 0),
                binding.size,
            )
        };
        let bind = |index: usize| {
            let dispatch = plan.dispatch(&plan.steps[index], &Aliasing::default());
            Ok(Compiled::new(self, dispatch)?.bind(self.device(), uniforms.block(index), locate))
        };
        Bound { dispatches: dispatches.clone().map(bind).collect::<Result<_>>()? }
            .record(&mut encoder);
        for Transfer { buffer, staged, .. } in downloads {
            encoder.copy_buffer_to_buffer(
                &buffers[*buffer],
                0,
                read_back,
                staged.start as u64,
                staged.len() as u64,
            );
        }
        let submitted = self.queue().submit([encoder.finish()]);
        let maps = [
            Mapping::start(upload, wgpu::MapMode::Write),
            Mapping::start(read_back, wgpu::MapMode::Read),
        ];
        Ok(InFlight { index, submitted, maps })
    }
}

fn download(
    submission: &Submission,
    read_back: &wgpu::Buffer,
    host: &Problem,
    arrays: &mut HostArrays<'_>,
) -> Result<()> {
    let view = read_back
        .get_mapped_range(..staged_len(&submission.downloads).max(VECTOR_BYTES) as u64)
        .map_err(|_| Error::DeviceLost)?;
    for transfer in &submission.downloads {
        let destination = arrays.bytes_mut(transfer.window.operand);
        for (staged, part) in transfer.contiguous_parts(host) {
            destination[part].copy_from_slice(&view[staged]);
        }
    }
    drop(view);
    read_back.unmap();
    Ok(())
}
