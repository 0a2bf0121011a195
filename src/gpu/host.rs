//! The one-call level: host slices in, host slices out.

use super::faults::{Mapping, Wait};
use super::stream::PIECE_BYTES;
use crate::problem::Problem;
use crate::slices::new_output;
use crate::{
    BufferRange, Element, Error, GpuNorm, GradientSums, Layer, Moments, Operand, Pass, Plan,
    Result, Slices, Strategy, TensorDesc,
};

impl GpuNorm {
    /// Normalizes a tensor in host memory, and returns the result. If the output has strides, the
    /// gaps in it are zeros.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub async fn normalize<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        input: &[T],
    ) -> Result<Vec<T>> {
        self.normalize_with(layer, tensor, input, Wait::Yield).await
    }

    /// Runs any pass on host memory, and returns the strategy that ran.
    ///
    /// Tensors of any size stream through at most 512 MiB of GPU memory, which is kept for the next
    /// call. [`Slices`] has an example.
    ///
    /// # Errors
    /// Whatever is wrong with the descriptions or the slices, before anything is written. After an
    /// error of the device, or if the future is dropped, results may be partly written.
    pub async fn run<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        slices: Slices<'_, T>,
    ) -> Result<Strategy> {
        self.run_with(layer, tensor, pass, slices, Wait::Yield).await
    }

    /// Reads back the first `len` records of a statistics buffer, once the work that was already
    /// submitted is done.
    ///
    /// # Errors
    /// If the buffer is short or lacks `BufferUsages::COPY_SRC`, or an error of the device.
    pub async fn read_statistics(
        &self,
        buffer: impl Into<BufferRange>,
        len: usize,
    ) -> Result<Vec<Moments>> {
        self.read_back(Operand::Statistics, buffer.into(), len, Wait::Yield).await
    }

    /// Like [`read_statistics`](Self::read_statistics), for a buffer of gradient sums.
    ///
    /// # Errors
    /// As for that.
    pub async fn read_gradient_sums(
        &self,
        buffer: impl Into<BufferRange>,
        len: usize,
    ) -> Result<Vec<GradientSums>> {
        self.read_back(Operand::GradientSums, buffer.into(), len, Wait::Yield).await
    }

    async fn normalize_with<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        input: &[T],
        wait: Wait,
    ) -> Result<Vec<T>> {
        let mut output = new_output(&Problem::new(layer, tensor, Pass::Forward)?, input)?;
        self.run_with(layer, tensor, Pass::Forward, Slices::new(input).output(&mut output), wait)
            .await?;
        Ok(output)
    }

    async fn run_with<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        mut slices: Slices<'_, T>,
        wait: Wait,
    ) -> Result<Strategy> {
        let host = Problem::new(layer, tensor, pass)?;
        slices.arrays.check(&host)?;
        let plan = Plan::in_pieces(host.with_dense_tensors(), &self.target, PIECE_BYTES)?;
        self.stream(&plan, &host, &mut slices.arrays, wait).await?;
        Ok(plan.strategy())
    }

    pub(crate) async fn read_back<R: bytemuck::Pod>(
        &self,
        operand: Operand,
        range: BufferRange,
        len: usize,
        wait: Wait,
    ) -> Result<Vec<R>> {
        let bytes = len.saturating_mul(size_of::<R>()).min(isize::MAX as usize);
        range.check(
            operand,
            wgpu::BufferUsages::COPY_SRC,
            wgpu::COPY_BUFFER_ALIGNMENT,
            bytes as u64,
        )?;
        if len == 0 {
            return Ok(Vec::new());
        }
        let copy = || {
            let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
            let read_back = self.new_buffer("gpunorm read-back", usage, bytes, false)?;
            let mut encoder = self
                .device()
                .create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("gpunorm") });
            encoder.copy_buffer_to_buffer(&range.buffer, range.offset, &read_back, 0, bytes as u64);
            let submitted = self.queue().submit([encoder.finish()]);
            Ok((submitted, Mapping::start(&read_back, wgpu::MapMode::Read), read_back))
        };
        let (submitted, map, read_back) = self.scoped(copy).await?;
        self.drive(submitted, wait).await?;
        map.finish().await?;
        let view = read_back.get_mapped_range(..).map_err(|_| Error::DeviceLost)?;
        Ok(bytemuck::pod_collect_to_vec(&view))
    }
}

/// The blocking twins, which a browser does not have.
#[cfg(not(target_arch = "wasm32"))]
#[expect(clippy::missing_errors_doc, reason = "the async twins list them")]
impl GpuNorm {
    /// [`normalize`](Self::normalize), blocking this thread.
    pub fn normalize_blocking<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        input: &[T],
    ) -> Result<Vec<T>> {
        pollster::block_on(self.normalize_with(layer, tensor, input, Wait::Block))
    }

    /// [`run`](Self::run), blocking this thread.
    pub fn run_blocking<T: Element>(
        &self,
        layer: &Layer,
        tensor: &TensorDesc,
        pass: Pass,
        slices: Slices<'_, T>,
    ) -> Result<Strategy> {
        pollster::block_on(self.run_with(layer, tensor, pass, slices, Wait::Block))
    }

    /// [`read_statistics`](Self::read_statistics), blocking this thread.
    pub fn read_statistics_blocking(
        &self,
        buffer: impl Into<BufferRange>,
        len: usize,
    ) -> Result<Vec<Moments>> {
        pollster::block_on(self.read_back(Operand::Statistics, buffer.into(), len, Wait::Block))
    }

    /// [`read_gradient_sums`](Self::read_gradient_sums), blocking this thread.
    pub fn read_gradient_sums_blocking(
        &self,
        buffer: impl Into<BufferRange>,
        len: usize,
    ) -> Result<Vec<GradientSums>> {
        pollster::block_on(self.read_back(Operand::GradientSums, buffer.into(), len, Wait::Block))
    }
}
