//! The arrays of one pass, in host memory.

use crate::pass::OperandMap;
use crate::problem::{Access, Problem};
use crate::{Element, Error, GradientSums, Layer, Moments, Operand, Pass, Result, TensorDesc};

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
    pub(crate) arrays: OperandMap<HostArray<'a>>,
    element: std::marker::PhantomData<T>,
}

pub(crate) enum HostArray<'a> {
    Shared(&'a [u8]),
    Exclusive(&'a mut [u8]),
    /// The input, when it is the output's slice.
    SameAsOutput,
}

impl<'a, T: Element> Slices<'a, T> {
    /// Starts with the input.
    pub fn new(input: &'a [T]) -> Self {
        let empty = Self { arrays: OperandMap::default(), element: std::marker::PhantomData };
        empty.reads(Operand::Input, input)
    }

    /// Starts with a slice that is both the input and the output.
    pub fn in_place(tensor: &'a mut [T]) -> Self {
        let mut slices = Self::new(&[]).output(tensor);
        slices.arrays.insert(Operand::Input, HostArray::SameAsOutput);
        slices
    }

    /// Where the result goes. After [`in_place`](Self::in_place), the first slice is only read.
    pub fn output(mut self, output: &'a mut [T]) -> Self {
        if let Some(HostArray::SameAsOutput) = self.arrays.get(Operand::Input) {
            let input = self.arrays.take_mut(Operand::Output);
            self.arrays.insert(Operand::Input, HostArray::Shared(input));
        }
        self.writes(Operand::Output, output)
    }

    /// What a layer with [`residual`](Layer::residual) adds.
    pub fn residual(self, residual: &'a [T]) -> Self {
        self.reads(Operand::Residual, residual)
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

    /// Where the scale's gradient goes. It is overwritten, not added to.
    pub fn grad_scale(self, gradient: &'a mut [f32]) -> Self {
        self.writes(Operand::GradScale, gradient)
    }

    /// Where the bias's gradient goes. It is overwritten, not added to.
    pub fn grad_bias(self, gradient: &'a mut [f32]) -> Self {
        self.writes(Operand::GradBias, gradient)
    }

    fn reads<U: bytemuck::Pod>(mut self, operand: Operand, values: &'a [U]) -> Self {
        self.arrays.insert(operand, HostArray::Shared(bytemuck::cast_slice(values)));
        self
    }

    fn writes<U: bytemuck::Pod>(mut self, operand: Operand, values: &'a mut [U]) -> Self {
        self.arrays.insert(operand, HostArray::Exclusive(bytemuck::cast_slice_mut(values)));
        self
    }

    /// Validates a whole call on these slices.
    pub(crate) fn check(&self, layer: &Layer, tensor: &TensorDesc, pass: Pass) -> Result<Problem> {
        let problem = Problem::new(layer, tensor, pass)?;
        if T::DTYPE != tensor.dtype {
            return Err(Error::ElementType { described: tensor.dtype, given: T::DTYPE });
        }
        if let Some(operand) =
            Operand::PARAMETERS.into_iter().find(|&operand| problem.uses(operand))
        {
            let reason = "is declared as a GPU buffer, but a call on slices needs its values";
            return Err(Error::Unsupported { operand, reason });
        }
        problem.check_given(&self.arrays)?;
        for (operand, need) in problem.needs.iter() {
            match (self.arrays.get(operand), need.access) {
                (Some(HostArray::Shared(_)), Access::Write) => {
                    let reason = match operand {
                        Operand::Statistics => {
                            "are written by this pass, so give them to `statistics_out`"
                        }
                        _ => "are written by this pass, so give them to `gradient_sums_out`",
                    };
                    return Err(Error::Unsupported { operand, reason });
                }
                (Some(HostArray::SameAsOutput), _)
                    if need.view != problem.need(Operand::Output).view =>
                {
                    return Err(Error::Strides("in place, the input's must be the output's"));
                }
                _ => {}
            }
            let actual = self.arrays.bytes(operand).len() / need.element_size;
            let may_be_longer = tensor.has_strides(operand);
            if actual < need.view.span || (actual > need.view.span && !may_be_longer) {
                return Err(Error::Length { operand, expected: need.view.span, actual });
            }
        }
        self.check_statistics(&problem)?;
        self.check_counts(&problem)?;
        let running: &[f32] = self.arrays.values(Operand::RunningVar);
        if let Some(channel) = running.iter().position(|&var| var < 0.0) {
            return Err(Error::NegativeVariance { channel, var: running[channel] });
        }
        Ok(problem)
    }

    /// The input's gradient needs sums over exactly the elements that the statistics cover.
    fn check_counts(&self, problem: &Problem) -> Result<()> {
        let Some(own) = problem.valid_counts().filter(|_| problem.gradients().input) else {
            return Ok(());
        };
        let given: &[GradientSums] = self.arrays.values(Operand::GradientSums);
        for (set, moments) in self.arrays.values::<Moments>(Operand::Statistics).iter().enumerate()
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
        let records: &[Moments] = self.arrays.values(Operand::Statistics);
        if must_be_filled && records.iter().any(|record| record.count == 0) {
            let reason = "have a record with no elements; an earlier pass must write them";
            return Err(Error::Unsupported { operand: Operand::Statistics, reason });
        }
        Ok(())
    }
}

impl<'a> OperandMap<HostArray<'a>> {
    /// An operand's bytes, or none if it was not given.
    pub fn bytes(&self, operand: Operand) -> &[u8] {
        match self.get(operand) {
            Some(HostArray::Shared(bytes)) => bytes,
            Some(HostArray::Exclusive(bytes)) => bytes,
            Some(HostArray::SameAsOutput) => self.bytes(Operand::Output),
            None => &[],
        }
    }

    pub fn values<V: bytemuck::Pod>(&self, operand: Operand) -> &[V] {
        let bytes = self.bytes(operand);
        // An empty slice of bytes need not be aligned.
        if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
    }

    pub fn bytes_mut(&mut self, operand: Operand) -> &mut [u8] {
        match self.get_mut(operand) {
            Some(HostArray::Exclusive(bytes)) => bytes,
            _ => &mut [],
        }
    }

    /// Takes a written operand's slice, and leaves an empty one.
    pub fn take_mut<V: bytemuck::Pod>(&mut self, operand: Operand) -> &'a mut [V] {
        match self.get_mut(operand) {
            Some(HostArray::Exclusive(bytes)) => bytemuck::cast_slice_mut(std::mem::take(bytes)),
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
    let expected = problem.need(operand).view.span;
    if actual < expected {
        return Err(Error::Length { operand, expected, actual });
    }
    bytemuck::try_zeroed_vec(problem.need(Operand::Output).view.span)
        .map_err(|()| Error::TooLarge("the output does not fit in memory"))
}
