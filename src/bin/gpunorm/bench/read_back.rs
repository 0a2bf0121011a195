//! Reads a buffer back.

use gpunorm::{GpuNorm, wgpu};

/// The first `len` bytes of a buffer, once all submitted work is done.
pub fn read_buffer(gpu: &GpuNorm, buffer: &wgpu::Buffer, len: usize) -> Vec<u8> {
    if len == 0 {
        return Vec::new();
    }
    let (sender, receiver) = std::sync::mpsc::channel();
    wgpu::util::DownloadBuffer::read_buffer(
        gpu.device(),
        gpu.queue(),
        &buffer.slice(..len.next_multiple_of(4) as u64),
        move |bytes| {
            drop(sender.send(bytes.map(|bytes| bytes[..len].to_vec())));
        },
    );
    // On OpenGL, wgpu ends every wait after 2.1 s.
    while let Err(error) = gpu.device().poll(wgpu::PollType::wait_indefinitely()) {
        assert!(matches!(error, wgpu::PollError::Timeout), "{error}");
    }
    receiver.recv().expect("the map should finish").expect("the buffer should map")
}
