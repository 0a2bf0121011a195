//! Describes a tensor's type, shape and place in memory.

use crate::{DType, Error, Operand, Result};

/// Which axis holds the channels. Layer and RMS norm ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Channels on axis 1: `[N, C, ...]`.
    #[default]
    Nchw,
    /// Channels on the last axis: `[N, ..., C]`.
    Nhwc,
}

/// A tensor's element type, layout and shape. It holds no data.
///
/// Shapes and strides are in memory order, from the outermost axis.
///
/// ```
/// use gpunorm::{DType, TensorDesc};
///
/// let photo = TensorDesc::nhwc(DType::F16, [1, 480, 640, 3]);
/// assert_eq!(photo.buffer_size(), 480 * 640 * 3 * 2);
///
/// // Read the colours of an RGBA image, and write them densely.
/// let colours = photo.input_strides(0, [480 * 640 * 4, 640 * 4, 4, 1]);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    pub(crate) shape: Vec<usize>,
    input: Option<(usize, Vec<usize>)>,
    output: Option<(usize, Vec<usize>)>,
}

impl TensorDesc {
    /// A dense tensor.
    pub fn new(dtype: DType, layout: Layout, shape: impl AsRef<[usize]>) -> Self {
        Self { dtype, layout, shape: shape.as_ref().to_vec(), input: None, output: None }
    }

    /// A dense tensor of shape `[N, C, ...]`, or any tensor for layer and RMS norm.
    pub fn nchw(dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        Self::new(dtype, Layout::Nchw, shape)
    }

    /// A dense tensor of shape `[N, ..., C]`.
    pub fn nhwc(dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        Self::new(dtype, Layout::Nhwc, shape)
    }

    /// Places the input, and its gradient, within a larger array.
    ///
    /// `offset` and `strides` count elements. Each stride must step over all of the next axis.
    #[must_use]
    pub fn input_strides(self, offset: usize, strides: impl AsRef<[usize]>) -> Self {
        Self { input: Some((offset, strides.as_ref().to_vec())), ..self }
    }

    /// Places the output, the residual and their gradients within larger arrays.
    ///
    /// Elements between those of the tensor stay as they were.
    #[must_use]
    pub fn output_strides(self, offset: usize, strides: impl AsRef<[usize]>) -> Self {
        Self { output: Some((offset, strides.as_ref().to_vec())), ..self }
    }

    /// Sets both [`input_strides`](Self::input_strides) and
    /// [`output_strides`](Self::output_strides), as working in place needs.
    #[must_use]
    pub fn strides(self, offset: usize, strides: impl AsRef<[usize]>) -> Self {
        self.input_strides(offset, &strides).output_strides(offset, &strides)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape, in memory order.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Bytes to allocate for a dense GPU buffer of this shape, rounded up to 16. Strides are not
    /// counted, as they are in [`Plan::buffer_size`](crate::Plan::buffer_size).
    ///
    /// A buffer that is only rounded up to 4 also works, through slower word-wide kernels.
    pub fn buffer_size(&self) -> u64 {
        let size = self.dtype.size() as u64;
        let bytes = self.shape.iter().fold(size, |bytes, &axis| bytes.saturating_mul(axis as u64));
        bytes.max(1).saturating_add(15) & !15
    }

    pub(crate) fn has_strides(&self, operand: Operand) -> bool {
        match operand {
            Operand::Input | Operand::GradInput => self.input.is_some(),
            _ => operand.is_tensor() && self.output.is_some(),
        }
    }

    /// The same tensor without strides.
    pub(crate) fn dense(&self) -> Self {
        Self::new(self.dtype, self.layout, &self.shape)
    }

    /// Where the input and the output lie.
    pub(crate) fn views(&self) -> Result<(View, View)> {
        // Zeros are left out so that no product of some of the axes can overflow either.
        let product = self.shape.iter().try_fold(1usize, |all, &axis| all.checked_mul(axis.max(1)));
        self.check_size(product)?;
        Ok((self.view(self.input.as_ref())?, self.view(self.output.as_ref())?))
    }

    fn check_size(&self, elements: Option<usize>) -> Result<usize> {
        elements
            .filter(|&elements| elements <= isize::MAX as usize / self.dtype.size())
            .ok_or(Error::TooLarge("the tensor's size in bytes overflows"))
    }

    fn view(&self, placement: Option<&(usize, Vec<usize>)>) -> Result<View> {
        let len = self.shape.iter().product();
        let Some((offset, strides)) = placement else { return Ok(View::dense(len)) };
        if strides.len() != self.shape.len() {
            return Err(Error::Strides("there must be one for each axis"));
        }
        if len == 0 {
            return Ok(View::dense(0));
        }
        let mut axes: Vec<Axis> = Vec::new();
        let mut extent = 1;
        for (&size, &stride) in self.shape.iter().zip(strides).rev().filter(|axis| *axis.0 > 1) {
            if stride < extent {
                return Err(Error::Strides("each must step over all of the next axis"));
            }
            let reach = stride.checked_mul(size - 1).and_then(|reach| reach.checked_add(extent));
            extent = self.check_size(reach)?;
            match axes.last_mut() {
                Some(inner) if inner.size * inner.stride == stride => inner.size *= size,
                _ => axes.push(Axis { size, stride }),
            }
        }
        let extent = self.check_size(offset.checked_add(extent))?;
        if let [] | [Axis { stride: 1, .. }] = axes[..] {
            axes.clear();
        }
        if axes.len() > MAX_STRIDED_AXES || axes.iter().any(|axis| axis.size > 1 << 31) {
            return Err(Error::TooLarge("strides can part at most 5 axes, of up to 2^31 each"));
        }
        Ok(View { offset: *offset, axes, extent })
    }
}

pub(crate) const MAX_STRIDED_AXES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub size: usize,
    pub stride: usize,
}

/// Maps the elements of a tensor, in order, to ever higher addresses in an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub offset: usize,
    /// From the innermost, with contiguous neighbours joined. Empty if there are no gaps.
    pub axes: Vec<Axis>,
    /// The least length of the array.
    pub extent: usize,
}

impl View {
    pub fn dense(len: usize) -> Self {
        Self { offset: 0, axes: Vec::new(), extent: len }
    }

    pub fn has_gaps(&self) -> bool {
        !self.axes.is_empty()
    }

    pub fn coordinates(&self, mut element: usize) -> impl Iterator<Item = (Axis, usize)> {
        self.axes.iter().map(move |&axis| {
            let coordinate = element % axis.size;
            element /= axis.size;
            (axis, coordinate)
        })
    }

    pub fn address(&self, element: usize) -> usize {
        let strided = self.coordinates(element).map(|(axis, at)| at * axis.stride).sum();
        self.offset + if self.has_gaps() { strided } else { element }
    }

    /// Whether each group of `lanes` elements from `first` on is contiguous and aligned in the array.
    pub fn keeps_vectors(&self, first: usize, lanes: usize) -> bool {
        let Some((inner, outer)) = self.axes.split_first() else {
            return (self.offset + first).is_multiple_of(lanes);
        };
        let starts =
            outer.iter().fold(self.offset | first | inner.size, |all, axis| all | axis.stride);
        inner.stride == 1 && starts.is_multiple_of(lanes)
    }

    /// The contiguous parts of the array that hold `elements`, each with its distance from
    /// the first of them.
    pub fn contiguous_parts(
        &self,
        elements: std::ops::Range<usize>,
    ) -> impl Iterator<Item = (usize, std::ops::Range<usize>)> {
        let contiguous = match self.axes.first() {
            None => usize::MAX,
            Some(&Axis { size, stride: 1 }) => size,
            Some(_) => 1,
        };
        let mut next = elements.start;
        std::iter::from_fn(move || {
            (next < elements.end).then(|| {
                let len = (contiguous - next % contiguous).min(elements.end - next);
                let (distance, address) = (next - elements.start, self.address(next));
                next += len;
                (distance, address..address + len)
            })
        })
    }
}
