//! Turns the ways in which wgpu reports trouble into [`Error`]s, without touching the app's handlers.

use std::task::{Context, Poll, Waker};

use futures_intrusive::channel::shared::{OneshotReceiver, oneshot_channel};

use crate::{Error, GpuNorm, Result};

/// How a call waits for the device on native targets. In a browser it always yields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// On this thread, which is quickest.
    #[cfg(not(target_arch = "wasm32"))]
    Block,
    /// On a helper thread, so that the executor keeps running.
    Yield,
}

impl Wait {
    #[cfg(not(target_arch = "wasm32"))]
    pub const SOONEST: Self = Self::Block;
    #[cfg(target_arch = "wasm32")]
    pub const SOONEST: Self = Self::Yield;
}

/// A buffer map on its way.
pub(crate) struct Mapping(OneshotReceiver<bool>);

impl Mapping {
    pub fn start(buffer: &wgpu::Buffer, mode: wgpu::MapMode) -> Self {
        let (sender, receiver) = oneshot_channel();
        buffer.map_async(mode, .., move |result| drop(sender.send(result.is_ok())));
        Self(receiver)
    }

    pub async fn finish(self) -> Result<()> {
        if self.0.receive().await == Some(true) { Ok(()) } else { Err(Error::DeviceLost) }
    }
}

impl GpuNorm {
    /// Runs `work`, and returns any error that the device reports for it.
    pub(crate) async fn scoped<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (result, [memory, validation]) = self.watch(work);
        memory.await.or(validation.await).map_or(result, |fault| Err(self.explain(fault)))
    }

    /// [`scoped`](Self::scoped) for calls that are not async. A browser reports errors only later,
    /// so there they go to the app's handler.
    pub(crate) fn guarded<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if cfg!(target_arch = "wasm32") { work() } else { at_once(self.scoped(work)) }
    }

    /// The same for work that compiles, which alone can fail inside the driver.
    pub(crate) fn guarded_compiling<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if cfg!(target_arch = "wasm32") {
            return work();
        }
        let scope = self.device().push_error_scope(wgpu::ErrorFilter::Internal);
        let result = self.guarded(work);
        at_once(scope.pop()).map_or(result, |fault| Err(Error::Device(fault.to_string())))
    }

    /// Error scopes belong to a thread, so they close before anything is awaited.
    fn watch<T, W: FnOnce() -> T>(
        &self,
        work: W,
    ) -> (T, [impl Future<Output = Option<wgpu::Error>> + use<T, W>; 2]) {
        let validation = self.device().push_error_scope(wgpu::ErrorFilter::Validation);
        let memory = self.device().push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        // What a failed allocation causes later is less telling, so memory comes first.
        (work(), [memory.pop(), validation.pop()])
    }

    fn explain(&self, fault: wgpu::Error) -> Error {
        // wgpu has no type for this outside its core.
        if fault.to_string().contains("doesn't match Device") {
            return Error::ForeignBuffer;
        }
        self.shared.pipelines.clear();
        if matches!(fault, wgpu::Error::OutOfMemory { .. }) {
            return Error::OutOfMemory;
        }
        // On a lost device, whatever is made is invalid, and using it is a validation error.
        let probe = || self.filled_buffer("gpunorm probe", wgpu::BufferUsages::COPY_SRC, &[0; 16]);
        self.watch(probe).0.err().unwrap_or_else(|| Error::Device(fault.to_string()))
    }

    /// A new buffer with these contents, which are whole words.
    pub(crate) fn filled_buffer(
        &self,
        label: &str,
        usage: wgpu::BufferUsages,
        contents: &[u8],
    ) -> Result<wgpu::Buffer> {
        let buffer = self.new_buffer(label, usage, contents.len(), true)?;
        // A lost device reports nothing to error scopes, but its buffers cannot be mapped.
        buffer.get_mapped_range_mut(..).map_err(|_| Error::DeviceLost)?.copy_from_slice(contents);
        buffer.unmap();
        Ok(buffer)
    }

    pub(crate) fn new_buffer(
        &self,
        label: &str,
        usage: wgpu::BufferUsages,
        size: usize,
        mapped_at_creation: bool,
    ) -> Result<wgpu::Buffer> {
        let size = size as u64;
        if size > self.shared.capabilities.limits.max_buffer_size {
            return Err(Error::TooLarge("a working buffer is past the device's largest"));
        }
        Ok(self.device().create_buffer(&wgpu::BufferDescriptor {
            label: Some(label),
            size,
            usage,
            mapped_at_creation,
        }))
    }

    /// Waits for a submission.
    pub(crate) async fn finish(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        let (sender, receiver) = oneshot_channel();
        self.queue().on_submitted_work_done(move || drop(sender.send(true)));
        self.drive(submission, Wait::SOONEST).await?;
        Mapping(receiver).finish().await
    }

    /// Drives the device until a submission is done, so that the maps behind it finish.
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) async fn drive(&self, submission: wgpu::SubmissionIndex, wait: Wait) -> Result<()> {
        let device = self.device().clone();
        let poll = move || {
            let until = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
            wait_until_done(|| device.poll(until.clone()))
        };
        if wait == Wait::Block {
            return if poll() { Ok(()) } else { Err(Error::DeviceLost) };
        }
        let (sender, receiver) = oneshot_channel();
        let waiter = std::thread::Builder::new().name("gpunorm wait".into());
        waiter
            .spawn(move || sender.send(poll()))
            .map_err(|error| Error::Device(error.to_string()))?;
        Mapping(receiver).finish().await
    }

    /// A browser drives the device itself.
    #[cfg(target_arch = "wasm32")]
    pub(crate) async fn drive(&self, _: wgpu::SubmissionIndex, _: Wait) -> Result<()> {
        Ok(())
    }
}

/// On native targets, an error scope has its answer as soon as it is popped.
fn at_once<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(answer) => answer,
        Poll::Pending => unreachable!("native error scopes do not wait"),
    }
}

/// Whether the wait ended well.
#[cfg(not(target_arch = "wasm32"))]
fn wait_until_done(mut poll: impl FnMut() -> Result<wgpu::PollStatus, wgpu::PollError>) -> bool {
    loop {
        // `poll` panics if the driver loses the device while it waits.
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(&mut poll)) {
            // On OpenGL, wgpu ends every wait after 2.1 s.
            Ok(Err(wgpu::PollError::Timeout)) => {}
            polled => return matches!(polled, Ok(Ok(_))),
        }
    }
}
