//! Describes a tensor's type, shape and place in memory.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::{DType, Error, Operand, Result};

/// Which axis holds the channels. Layer, RMS and L2 norm ignore it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Channels on axis 1: `[N, C, ...]`.
    #[default]
    Nchw,
    /// Channels on the last axis: `[N, ..., C]`.
    Nhwc,
}

/// The shape that a pass's tensors share, and their types and strides. It holds no data.
///
/// Unless they are given strides, the tensors lie in the order of the shape, from the outermost axis.
///
/// ```
/// use gpunorm::{DType, TensorDesc};
///
/// let photo = TensorDesc::nhwc(DType::F16, [1, 480, 640, 3]);
/// assert_eq!(photo.buffer_size(), 480 * 640 * 3 * 2);
///
/// // Read the colours of an RGBA image, and write them densely.
/// let colours = photo.input_strides(0, [480 * 640 * 4, 640 * 4, 4, 1]);
///
/// // A shape of [N, C, H, W] that lies with its channels last.
/// let permuted = TensorDesc::nchw(DType::F32, [1, 8, 4, 4]).strides(0, [128, 1, 32, 8]);
///
/// // Tokens in bf16, beside a residual stream in f32.
/// let tokens = TensorDesc::dense(DType::BF16, [77, 4096]).addend_dtype(DType::F32);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorDesc {
    dtype: DType,
    pub(crate) layout: Layout,
    pub(crate) shape: SmallVec<usize, 5>,
    dtypes: BTreeMap<Operand, DType>,
    placements: BTreeMap<Operand, Placement>,
}

/// Where something lies in a larger array, in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Placement {
    pub offset: usize,
    pub strides: Vec<usize>,
}

impl TensorDesc {
    /// A dense tensor.
    pub fn new(dtype: DType, layout: Layout, shape: impl AsRef<[usize]>) -> Self {
        Self {
            dtype,
            layout,
            shape: shape.as_ref().into(),
            dtypes: BTreeMap::new(),
            placements: BTreeMap::new(),
        }
    }

    /// A dense tensor for layer, RMS and L2 norm, such as a matrix of tokens. Other layers take it for
    /// [`nchw`](Self::nchw).
    pub fn dense(dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        Self::new(dtype, Layout::Nchw, shape)
    }

    /// A dense tensor of shape `[N, C, ...]`.
    pub fn nchw(dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        Self::new(dtype, Layout::Nchw, shape)
    }

    /// A dense tensor of shape `[N, ..., C]`.
    pub fn nhwc(dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        Self::new(dtype, Layout::Nhwc, shape)
    }

    /// Gives the output, the residual and their gradients another type than the input's.
    #[must_use]
    pub fn output_dtype(self, dtype: DType) -> Self {
        self.with_dtype(Operand::Output, dtype)
    }

    /// Gives the addend, the sum and their gradients another type than the input's.
    #[must_use]
    pub fn addend_dtype(self, dtype: DType) -> Self {
        self.with_dtype(Operand::Addend, dtype)
    }

    /// Gives any one tensor its own type. Those that follow it, such as its gradient, get it too.
    #[must_use]
    pub fn with_dtype(mut self, tensor: Operand, dtype: DType) -> Self {
        match tensor {
            Operand::Input => self.dtype = dtype,
            _ => _ = self.dtypes.insert(tensor, dtype),
        }
        self
    }

    /// Places the input, and its gradient, within a larger array.
    ///
    /// `offset` and `strides` count elements. The axes may lie in any order, but no two elements at one
    /// address.
    #[must_use]
    pub fn input_strides(self, offset: usize, strides: impl AsRef<[usize]>) -> Self {
        self.with_strides(Operand::Input, offset, strides)
    }

    /// Places all other tensors within larger arrays: the output, the residual, the addend, the sum and
    /// their gradients.
    ///
    /// Elements between those of the tensor stay as they were.
    #[must_use]
    pub fn output_strides(self, offset: usize, strides: impl AsRef<[usize]>) -> Self {
        self.with_strides(Operand::Output, offset, strides)
    }

    /// Places any one tensor. Its gradient follows it, and the sum follows the addend.
    #[must_use]
    pub fn with_strides(
        mut self,
        tensor: Operand,
        offset: usize,
        strides: impl AsRef<[usize]>,
    ) -> Self {
        self.placements.insert(tensor, Placement { offset, strides: strides.as_ref().into() });
        self
    }

    /// Sets both [`input_strides`](Self::input_strides) and
    /// [`output_strides`](Self::output_strides), as working in place needs.
    #[must_use]
    pub fn strides(self, offset: usize, strides: impl AsRef<[usize]>) -> Self {
        self.input_strides(offset, &strides).output_strides(offset, &strides)
    }

    /// The element type of one of the tensors.
    #[inline]
    pub fn dtype_of(&self, tensor: Operand) -> DType {
        let mut leaders = std::iter::successors(Some(tensor), |tensor| tensor.follows());
        let own =
            (!self.dtypes.is_empty()).then(|| leaders.find_map(|tensor| self.dtypes.get(&tensor)));
        own.flatten().copied().unwrap_or(self.dtype)
    }

    /// The input's element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Bytes to allocate for a dense GPU buffer of this shape, rounded up to 16. Strides and
    /// other tensors' types are not counted, as they are in [`Plan::buffer_size`](crate::Plan::buffer_size).
    ///
    /// A buffer that is only rounded up to 4 also works, through slower word-wide kernels.
    pub fn buffer_size(&self) -> u64 {
        let size = self.dtype.size() as u64;
        let bytes = self.shape.iter().fold(size, |bytes, &axis| bytes.saturating_mul(axis as u64));
        bytes.max(1).saturating_add(15) & !15
    }

    #[inline]
    pub(crate) fn placement_of(&self, tensor: Operand) -> Option<&Placement> {
        let leader = |tensor: &Operand| match tensor {
            Operand::Output => None,
            Operand::Addend => Some(Operand::Output),
            other => other.follows(),
        };
        let mut leaders = std::iter::successors(Some(tensor), leader);
        (!self.placements.is_empty())
            .then(|| leaders.find_map(|tensor| self.placements.get(&tensor)))?
    }

    #[inline]
    pub(crate) fn check_options(&self) -> Result<()> {
        if self.dtypes.is_empty() && self.placements.is_empty() {
            return Ok(());
        }
        match self.dtypes.keys().chain(self.placements.keys()).find(|operand| !operand.is_tensor())
        {
            Some(&operand) => Err(Error::Unsupported {
                operand,
                reason: "does not have the tensor's shape; a parameter's type and strides belong to its `Param`",
            }),
            None => Ok(()),
        }
    }
}
