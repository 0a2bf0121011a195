//! The arrays of one pass, in host memory.

use crate::Access;
use crate::operand::OperandSet;
use crate::problem::Problem;
use crate::{
    DType, Element, Error, GradientSums, Layer, Moments, Operand, OperandDesc, Pass, Result,
    TensorDesc,
};

/// The arrays of one pass, in host memory. Give exactly those that the [`Pass`] needs.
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

/// A plain array, so that the borrow checker treats `Slices` as it does the slices themselves.
#[derive(Default)]
pub(crate) struct HostArrays<'a> {
    keys: OperandSet,
    all: [Option<HostArray<'a>>; Operand::COUNT],
}

pub(crate) struct HostArray<'a> {
    pub bytes: Bytes<'a>,
    /// The type of a tensor's elements, unless it was given as bytes.
    dtype: Option<DType>,
}

pub(crate) enum Bytes<'a> {
    Shared(&'a [u8]),
    Exclusive(&'a mut [u8]),
    /// It is the slice of this result.
    SameAs(Operand),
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
        empty.reads_tensor(Operand::Input, input)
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
        if let Some(Bytes::SameAs(Operand::Output)) =
            self.arrays.get(Operand::Input).map(|input| &input.bytes)
        {
            let input: &[T] = self.arrays.take_mut(Operand::Output);
            self = self.reads_tensor(Operand::Input, input);
        }
        self.writes_tensor(Operand::Output, output)
    }

    /// What a layer with [`residual`](Layer::residual) adds.
    pub fn residual(self, residual: &'a [T]) -> Self {
        self.reads_tensor(Operand::Residual, residual)
    }

    /// The statistics that [`Pass::Normalize`] and the backward passes read.
    pub fn statistics(self, statistics: &'a [Moments]) -> Self {
        self.reads(Operand::Statistics, statistics)
    }

    /// Where [`Pass::Statistics`] and [`Pass::ForwardWithStatistics`] write
    /// [`statistics_len`](Layer::statistics_len) records.
    pub fn statistics_out(self, statistics: &'a mut [Moments]) -> Self {
        self.writes(Operand::Statistics, statistics)
    }

    /// The sums that [`Pass::BackwardWithSums`] reads.
    pub fn gradient_sums(self, sums: &'a [GradientSums]) -> Self {
        self.reads(Operand::GradientSums, sums)
    }

    /// Where [`Pass::GradientSums`] writes [`statistics_len`](Layer::statistics_len) records.
    pub fn gradient_sums_out(self, sums: &'a mut [GradientSums]) -> Self {
        self.writes(Operand::GradientSums, sums)
    }

    /// The statistics that a layer with [`running`](Layer::running) updates, one per channel.
    pub fn running(self, mean: &'a mut [f32], var: &'a mut [f32]) -> Self {
        self.writes(Operand::RunningMean, mean).writes(Operand::RunningVar, var)
    }

    /// The gradient of the output.
    pub fn grad_output(self, gradient: &'a [T]) -> Self {
        self.reads_tensor(Operand::GradOutput, gradient)
    }

    /// Where the input's gradient goes.
    pub fn grad_input(self, gradient: &'a mut [T]) -> Self {
        self.writes_tensor(Operand::GradInput, gradient)
    }

    /// Where the residual's gradient goes.
    pub fn grad_residual(self, gradient: &'a mut [T]) -> Self {
        self.writes_tensor(Operand::GradResidual, gradient)
    }

    /// Where the scale's gradient goes. It is overwritten, not added to.
    pub fn grad_scale(self, gradient: &'a mut [f32]) -> Self {
        self.writes(Operand::GradScale, gradient)
    }

    /// Where the bias's gradient goes. It is overwritten, not added to.
    pub fn grad_bias(self, gradient: &'a mut [f32]) -> Self {
        self.writes(Operand::GradBias, gradient)
    }

    #[inline]
    fn with(mut self, operand: Operand, bytes: Bytes<'a>, dtype: Option<DType>) -> Self {
        self.arrays.keys.insert(operand);
        self.arrays.all[operand as usize] = Some(HostArray { bytes, dtype });
        self
    }

    fn reads<U: bytemuck::Pod>(self, operand: Operand, values: &'a [U]) -> Self {
        self.with(operand, Bytes::Shared(bytemuck::cast_slice(values)), None)
    }

    fn writes<U: bytemuck::Pod>(self, operand: Operand, values: &'a mut [U]) -> Self {
        self.with(operand, Bytes::Exclusive(bytemuck::cast_slice_mut(values)), None)
    }

    fn reads_tensor<U: Element>(self, operand: Operand, values: &'a [U]) -> Self {
        self.with(operand, Bytes::Shared(bytemuck::cast_slice(values)), Some(U::DTYPE))
    }

    fn writes_tensor<U: Element>(self, operand: Operand, values: &'a mut [U]) -> Self {
        self.with(operand, Bytes::Exclusive(bytemuck::cast_slice_mut(values)), Some(U::DTYPE))
    }

    /// Validates a whole call on these slices.
    pub(crate) fn check(&self, layer: &Layer, tensor: &TensorDesc, pass: Pass) -> Result<Problem> {
        let problem = Problem::new(layer, tensor, pass)?;
        if let Some(operand) =
            Operand::PARAMETERS.into_iter().find(|&operand| problem.uses(operand))
        {
            let reason = "is declared as a GPU buffer, but a call on slices needs its values";
            return Err(Error::Unsupported { operand, reason });
        }
        problem.check_given(self.arrays.keys)?;
        for (desc, array) in problem.needs.values().zip(self.arrays.all.iter().flatten()) {
            self.check_array(&problem, desc, array, tensor.has_strides(desc.operand))?;
        }
        self.check_statistics(&problem)?;
        self.check_counts(&problem)?;
        let running: &[f32] = self.arrays.elements(Operand::RunningVar);
        if let Some(channel) = running.iter().position(|&var| var < 0.0) {
            return Err(Error::NegativeVariance { channel, var: running[channel] });
        }
        Ok(problem)
    }

    fn check_array(
        &self,
        problem: &Problem,
        desc: &OperandDesc,
        array: &HostArray,
        may_be_longer: bool,
    ) -> Result<()> {
        let operand = desc.operand;
        if let Some((described, given)) = desc.dtype.zip(array.dtype).filter(|(a, b)| a != b) {
            return Err(Error::ElementType { described, given });
        }
        match array.bytes {
            Bytes::Shared(_) if desc.access != Access::Read => {
                let reason = match operand {
                    Operand::Statistics => {
                        "are written by this pass, so give them to `statistics_out`"
                    }
                    Operand::GradientSums => {
                        "are written by this pass, so give them to `gradient_sums_out`"
                    }
                    _ => "is written by this pass, so give it to `bytes_mut`",
                };
                return Err(Error::Unsupported { operand, reason });
            }
            Bytes::SameAs(result) if (operand, result) != (Operand::Input, Operand::Output) => {
                return Err(Error::Overlap(operand, result));
            }
            Bytes::SameAs(result) => {
                let other = problem.needs.get(result).ok_or(Error::Unused(result))?;
                if desc.view != other.view {
                    return Err(Error::Strides("in place, the input's must be the output's"));
                }
                return Ok(());
            }
            _ => {}
        }
        let (bytes, size) = (self.arrays.bytes(operand), desc.element_size());
        let (expected, actual) = (desc.view.extent, bytes.len() / size);
        if actual < expected
            || (bytes.len() > desc.bytes() && !may_be_longer)
            || bytes.len() % size != 0
        {
            let actual = if actual < expected { actual } else { bytes.len().div_ceil(size) };
            return Err(Error::Length { operand, expected, actual });
        }
        let (offset, alignment) = (bytes.as_ptr().addr() as u64, size.min(4) as u64);
        if !bytes.is_empty() && offset & (alignment - 1) != 0 {
            return Err(Error::Misaligned { operand, offset, alignment });
        }
        Ok(())
    }

    /// The input's gradient needs sums over exactly the elements that the statistics cover.
    fn check_counts(&self, problem: &Problem) -> Result<()> {
        let Some(own) = problem.valid_counts().filter(|_| problem.gradients().input) else {
            return Ok(());
        };
        let given: &[GradientSums] = self.arrays.elements(Operand::GradientSums);
        for (set, moments) in
            self.arrays.elements::<Moments>(Operand::Statistics).iter().enumerate()
        {
            let statistics = moments.count as usize;
            let sums = given.get(set).map_or_else(|| own(set), |sums| sums.count as usize);
            if sums != statistics {
                return Err(Error::CountMismatch { set, statistics, sums });
            }
        }
        Ok(())
    }

    /// Without padding every set has elements, so an empty record was never filled in.
    fn check_statistics(&self, problem: &Problem) -> Result<()> {
        let must_be_filled = !problem.computes_moments()
            && problem.padding.is_none()
            && problem.geometry.size.len() > 0;
        let records: &[Moments] = self.arrays.elements(Operand::Statistics);
        if must_be_filled && records.iter().any(|record| record.count == 0) {
            let reason = "have a record with no elements; an earlier pass must write them";
            return Err(Error::Unsupported { operand: Operand::Statistics, reason });
        }
        Ok(())
    }
}

impl<'a> HostArrays<'a> {
    #[inline]
    pub fn get(&self, operand: Operand) -> Option<&HostArray<'a>> {
        self.all[operand as usize].as_ref()
    }

    /// An operand's bytes, or none if it was not given.
    pub fn bytes(&self, operand: Operand) -> &[u8] {
        match self.get(operand).map(|array| &array.bytes) {
            Some(Bytes::Shared(bytes)) => bytes,
            Some(Bytes::Exclusive(bytes)) => bytes,
            Some(&Bytes::SameAs(result)) => self.bytes(result),
            None => &[],
        }
    }

    pub fn elements<V: bytemuck::Pod>(&self, operand: Operand) -> &[V] {
        let bytes = self.bytes(operand);
        // An empty slice of bytes need not be aligned.
        if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
    }

    pub fn bytes_mut(&mut self, operand: Operand) -> &mut [u8] {
        match self.all[operand as usize].as_mut().map(|array| &mut array.bytes) {
            Some(Bytes::Exclusive(bytes)) => bytes,
            _ => &mut [],
        }
    }

    /// Takes a written operand's slice, and leaves an empty one.
    pub fn take_mut<V: bytemuck::Pod>(&mut self, operand: Operand) -> &'a mut [V] {
        match self.all[operand as usize].as_mut().map(|array| &mut array.bytes) {
            Some(Bytes::Exclusive(bytes)) if !bytes.is_empty() => {
                bytemuck::cast_slice_mut(std::mem::take(bytes))
            }
            _ => &mut [],
        }
    }
}

/// A zeroed output for the one-call `normalize` methods. The input is checked first, so that a
/// wrong shape cannot ask for a huge allocation.
pub(crate) fn new_output<T: Element>(
    layer: &Layer,
    tensor: &TensorDesc,
    input: &[T],
) -> Result<Vec<T>> {
    let problem = Problem::new(layer, tensor, Pass::Forward)?;
    let (operand, actual) = (Operand::Input, input.len());
    let expected = problem.need(operand).view.extent;
    if actual < expected {
        return Err(Error::Length { operand, expected, actual });
    }
    bytemuck::try_zeroed_vec(problem.need(Operand::Output).view.extent)
        .map_err(|()| Error::TooLarge("the output does not fit in memory"))
}
