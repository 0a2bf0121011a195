//! The arrays of one pass, in host memory.

use crate::host_arrays::{Bytes, HostArrays};
use crate::problem::Problem;
use crate::{DType, Element, Error, GradientSums, Moments, Operand, Result};
#[cfg(doc)]
use crate::{Layer, Pass};

/// The arrays of one pass, in host memory. Give exactly those that the layer and the [`Pass`] need.
///
/// Dense slices must have exactly the tensor's length. Strided ones may be longer than they need.
///
/// ```
/// use gpunorm::{DType, GpuNorm, Gradients, Layer, Moments, Pass, Slices, TensorDesc};
///
/// let gpu = GpuNorm::new()?;
/// let (layer, tensor) = (Layer::layer(-1), TensorDesc::nchw(DType::F32, [1, 3]));
/// let (x, mut y, mut saved) = ([1.0, 2.0, 4.0], [0.0; 3], [Moments::default()]);
/// let slices = Slices::new(&x).output(&mut y).statistics_out(&mut saved);
/// gpu.run_blocking(&layer, &tensor, Pass::ForwardWithStatistics, slices)?;
///
/// let (dy, mut dx) = ([1.0, 0.0, 0.0], [0.0; 3]);
/// let slices = Slices::new(&x).statistics(&saved).grad_output(&dy).grad_input(&mut dx);
/// gpu.run_blocking(&layer, &tensor, Pass::Backward(Gradients::INPUT), slices)?;
/// assert!(dx.iter().sum::<f32>().abs() < 1e-6);
/// # Ok::<(), gpunorm::Error>(())
/// ```
#[must_use]
pub struct Slices<'a, T> {
    pub(crate) arrays: HostArrays<'a>,
    element: std::marker::PhantomData<T>,
}

/// For code that goes by [`Layer::operands`], and learns the types only when it runs.
///
/// ```
/// # use gpunorm::*;
/// let (x, mut y) = ([f16::from_f32(3.0); 2], [f16::ZERO; 2]);
/// let slices = Slices::untyped()
///     .bytes(Operand::Input, bytemuck::cast_slice(&x))
///     .bytes_mut(Operand::Output, bytemuck::cast_slice_mut(&mut y));
/// CpuNorm::new().run(&Layer::rms(-1), &TensorDesc::nchw(DType::F16, [2]), Pass::Forward, slices)?;
/// assert_eq!(y, [f16::ONE; 2]);
/// # Ok::<(), Error>(())
/// ```
impl<'a> Slices<'a, f32> {
    /// Starts with no arrays.
    pub fn untyped() -> Self {
        Self { arrays: HostArrays::default(), element: std::marker::PhantomData }
    }

    /// Gives an operand that is read. It must be aligned as its elements are.
    pub fn bytes(self, operand: Operand, bytes: &'a [u8]) -> Self {
        self.with(operand, Bytes::Shared(bytes), None)
    }

    /// Gives any operand. It must be aligned as its elements are.
    pub fn bytes_mut(self, operand: Operand, bytes: &'a mut [u8]) -> Self {
        self.with(operand, Bytes::Exclusive(bytes), None)
    }
}

impl<'a, T: Element> Slices<'a, T> {
    /// Starts with the input.
    pub fn new(input: &'a [T]) -> Self {
        let empty = Self { arrays: HostArrays::default(), element: std::marker::PhantomData };
        empty.reads(Operand::Input, input)
    }

    /// Starts with a slice that is both the input and the output.
    pub fn in_place(tensor: &'a mut [T]) -> Self {
        Self::new(&[]).output(tensor).same_array(Operand::Input, Operand::Output)
    }

    /// Says that an operand is read from the slice of a result, which then overwrites it.
    pub fn same_array(self, read: Operand, result: Operand) -> Self {
        self.with(read, Bytes::SameAs(result), None)
    }

    /// Where the result goes. After [`in_place`](Self::in_place), the first slice is only read.
    pub fn output(mut self, output: &'a mut [T]) -> Self {
        if self.arrays.home(Operand::Input) == Operand::Output {
            let input: &[T] = self.arrays.take_mut(Operand::Output);
            self = self.reads(Operand::Input, input);
        }
        self.writes(Operand::Output, output)
    }

    /// What a layer with [`residual`](Layer::residual) adds.
    pub fn residual(self, residual: &'a [T]) -> Self {
        self.reads(Operand::Residual, residual)
    }

    /// The statistics that [`Pass::Normalize`] and the backward passes read.
    pub fn statistics(self, statistics: &'a [Moments]) -> Self {
        self.with(Operand::Statistics, Bytes::Shared(bytemuck::cast_slice(statistics)), None)
    }

    /// Where [`Pass::Statistics`] and [`Pass::ForwardWithStatistics`] write
    /// [`statistics_len`](Layer::statistics_len) records.
    pub fn statistics_out(self, statistics: &'a mut [Moments]) -> Self {
        self.with(Operand::Statistics, Bytes::Exclusive(bytemuck::cast_slice_mut(statistics)), None)
    }

    /// The sums that [`Pass::BackwardWithSums`] reads.
    pub fn gradient_sums(self, sums: &'a [GradientSums]) -> Self {
        self.with(Operand::GradientSums, Bytes::Shared(bytemuck::cast_slice(sums)), None)
    }

    /// Where [`Pass::GradientSums`] writes [`statistics_len`](Layer::statistics_len) records.
    pub fn gradient_sums_out(self, sums: &'a mut [GradientSums]) -> Self {
        self.with(Operand::GradientSums, Bytes::Exclusive(bytemuck::cast_slice_mut(sums)), None)
    }

    /// The statistics that a layer with [`running`](Layer::running) updates, one per channel.
    pub fn running(self, mean: &'a mut [f32], var: &'a mut [f32]) -> Self {
        self.writes(Operand::RunningMean, mean).writes(Operand::RunningVar, var)
    }

    /// The gradient of the output.
    pub fn grad_output(self, gradient: &'a [T]) -> Self {
        self.reads(Operand::GradOutput, gradient)
    }

    /// Where the input's gradient goes.
    pub fn grad_input(self, gradient: &'a mut [T]) -> Self {
        self.writes(Operand::GradInput, gradient)
    }

    /// Where the residual's gradient goes.
    pub fn grad_residual(self, gradient: &'a mut [T]) -> Self {
        self.writes(Operand::GradResidual, gradient)
    }

    /// Where the scale's gradient goes.
    pub fn grad_scale(self, gradient: &'a mut [f32]) -> Self {
        self.writes(Operand::GradScale, gradient)
    }

    /// Where the bias's gradient goes.
    pub fn grad_bias(self, gradient: &'a mut [f32]) -> Self {
        self.writes(Operand::GradBias, gradient)
    }

    /// What a layer with [`addend`](Layer::addend) adds.
    pub fn addend<U: Element>(self, addend: &'a [U]) -> Self {
        self.reads(Operand::Addend, addend)
    }

    /// Where a layer with [`sum`](Layer::sum) writes it.
    pub fn sum<U: Element>(self, sum: &'a mut [U]) -> Self {
        self.writes(Operand::Sum, sum)
    }

    /// An addend that the sum overwrites, as a residual stream is.
    pub fn addend_in_place<U: Element>(self, stream: &'a mut [U]) -> Self {
        self.sum(stream).same_array(Operand::Addend, Operand::Sum)
    }

    /// The gradient of the sum.
    pub fn grad_sum<U: Element>(self, gradient: &'a [U]) -> Self {
        self.reads(Operand::GradSum, gradient)
    }

    /// Where the addend's gradient goes.
    pub fn grad_addend<U: Element>(self, gradient: &'a mut [U]) -> Self {
        self.writes(Operand::GradAddend, gradient)
    }

    /// Where the broadcast addend's gradient goes.
    pub fn grad_broadcast_addend(self, gradient: &'a mut [f32]) -> Self {
        self.writes(Operand::GradBroadcastAddend, gradient)
    }

    /// Gives any array that is read, in any type: a tensor with a type of its own, or a scale, bias or
    /// broadcast addend that is declared as [`Param::Buffer`](crate::Param::Buffer).
    pub fn reads<U: Element>(self, operand: Operand, values: &'a [U]) -> Self {
        self.with(operand, Bytes::Shared(bytemuck::cast_slice(values)), Some(U::DTYPE))
    }

    /// Gives any result, in any type.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let (x, mut y) = ([3f32, 3.0], [bf16::ZERO; 2]);
    /// let tensor = TensorDesc::dense(DType::F32, [2]).output_dtype(DType::BF16);
    /// let slices = Slices::new(&x).writes(Operand::Output, &mut y);
    /// CpuNorm::new().run(&Layer::rms(-1), &tensor, Pass::Forward, slices)?;
    /// assert_eq!(y, [bf16::ONE; 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn writes<U: Element>(self, operand: Operand, values: &'a mut [U]) -> Self {
        self.with(operand, Bytes::Exclusive(bytemuck::cast_slice_mut(values)), Some(U::DTYPE))
    }

    #[inline]
    fn with(mut self, operand: Operand, bytes: Bytes<'a>, dtype: Option<DType>) -> Self {
        self.arrays.insert(operand, bytes, dtype);
        self
    }
}

/// A zeroed output for the one-call `normalize` methods. The input is checked first, so that a
/// wrong shape cannot ask for a huge allocation.
pub(crate) fn new_output<T: Element>(problem: &Problem, input: &[T]) -> Result<Vec<T>> {
    let (operand, actual) = (Operand::Input, input.len());
    let expected = problem.need(operand).view.extent;
    if actual < expected {
        return Err(Error::Length { operand, expected, actual });
    }
    #[allow(unused_mut, reason = "only Linux is given advice")]
    let mut output = bytemuck::try_zeroed_vec(problem.need(Operand::Output).view.extent)
        .map_err(|()| Error::TooLarge("the output does not fit in memory"))?;
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(bytemuck::cast_slice_mut(&mut output));
    Ok(output)
}

/// Faulting in small pages takes several times as long as filling them.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "`madvise` takes a pointer")]
fn ask_for_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = bytes.as_ptr().align_offset(HUGE_PAGE);
    let len = bytes.len().saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the pages are ours, and this advice changes none of their contents.
        unsafe { libc::madvise(bytes[skipped..].as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}
