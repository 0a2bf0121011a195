//! Describes a tensor's type, shape and place in memory.

use std::collections::BTreeMap;

use smallvec::SmallVec;
use wgpu::TextureFormat;

use crate::pixels::Pixels;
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
    /// The formats of those that are images, each with whether it is a texture.
    images: [Option<(TextureFormat, bool)>; 2],
}

const IMAGES: [Operand; 2] = [Operand::Input, Operand::Output];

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
            images: [None; 2],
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

    /// An image that is read from one texture and written to another. Its shape is
    /// `[1, height, width, colours]`, since alpha is not a channel. `docs/pictures.md` tells the rest.
    pub fn texture(format: TextureFormat, width: u32, height: u32) -> Self {
        Self::image(format, width, height).input_texture(format).output_texture(format)
    }

    /// The same for pixels that lie row by row in buffers or slices. As in a texture, a byte stands for a
    /// number from 0 to 1.
    ///
    /// ```
    /// # use gpunorm::*;
    /// let picture = TensorDesc::pixels(wgpu::TextureFormat::Rgba8Unorm, 3, 1);
    /// let layer = Layer::instance().scale(0.2).bias(0.4).eps(0.0);
    /// let mut rgba: [u8; 12] = [10, 20, 30, 255, 11, 22, 33, 128, 10, 22, 30, 0];
    /// CpuNorm::new().run(&layer, &picture, Pass::Forward, Slices::in_place(&mut rgba))?;
    /// assert_eq!(rgba, [51, 51, 51, 255, 153, 153, 153, 128, 51, 153, 51, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn pixels(format: TextureFormat, width: u32, height: u32) -> Self {
        Self::image(format, width, height).input_pixels(format).output_pixels(format)
    }

    fn image(format: TextureFormat, width: u32, height: u32) -> Self {
        Self::nhwc(
            DType::F32,
            [1, height as usize, width as usize, format.components().min(3).into()],
        )
    }

    /// Reads the input from a texture. The other tensors keep the type and the layout.
    ///
    /// ```
    /// # use gpunorm::*;
    /// // From a frame to a model's input, and from its output to a frame.
    /// let model = TensorDesc::nchw(DType::F16, [1, 3, 224, 224]);
    /// let there = model.clone().input_texture(wgpu::TextureFormat::Bgra8Unorm);
    /// let back = model.output_texture(wgpu::TextureFormat::Rgba8Unorm);
    /// ```
    #[must_use]
    pub fn input_texture(mut self, format: TextureFormat) -> Self {
        self.images[0] = Some((format, true));
        self
    }

    /// Writes the output to a storage texture.
    #[must_use]
    pub fn output_texture(mut self, format: TextureFormat) -> Self {
        self.images[1] = Some((format, true));
        self
    }

    /// Reads the input from [`pixels`](Self::pixels) in a buffer or a slice.
    #[must_use]
    pub fn input_pixels(mut self, format: TextureFormat) -> Self {
        self.images[0] = Some((format, false));
        self
    }

    /// Writes the output as [`pixels`](Self::pixels) in a buffer or a slice.
    #[must_use]
    pub fn output_pixels(mut self, format: TextureFormat) -> Self {
        self.images[1] = Some((format, false));
        self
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

    /// Gives any one tensor its own type. Those that follow it, such as its gradient, get it too. An image
    /// becomes a plain tensor.
    #[must_use]
    pub fn with_dtype(mut self, tensor: Operand, dtype: DType) -> Self {
        if let Some(index) = IMAGES.iter().position(|&own| own == tensor) {
            self.images[index] = None;
        }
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
        if let Ok(Some(pixels)) = self.pixels_of(tensor) {
            return pixels.dtype();
        }
        let mut leaders = std::iter::successors(Some(tensor), |tensor| tensor.follows());
        let own =
            (!self.dtypes.is_empty()).then(|| leaders.find_map(|tensor| self.dtypes.get(&tensor)));
        own.flatten().copied().unwrap_or(self.dtype)
    }

    /// The input's element type.
    pub fn dtype(&self) -> DType {
        self.dtype_of(Operand::Input)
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
        let size = self.dtype().size() as u64;
        let mut bytes =
            self.shape.iter().fold(size, |bytes, &axis| bytes.saturating_mul(axis as u64));
        if let Ok(Some(pixels)) = self.pixels_of(Operand::Input) {
            bytes = (bytes / pixels.colours() as u64).saturating_mul(pixels.stored() as u64);
        }
        bytes.max(1).saturating_add(15) & !15
    }

    /// The tensors that are images.
    #[inline]
    pub(crate) fn images(&self) -> impl Iterator<Item = Operand> {
        IMAGES.into_iter().zip(self.images).filter_map(|(operand, image)| image.and(Some(operand)))
    }

    #[inline]
    pub(crate) fn pixels_of(&self, tensor: Operand) -> Result<Option<Pixels>> {
        let image =
            IMAGES.iter().position(|&own| own == tensor).and_then(|index| self.images[index]);
        image.map(|(format, is_texture)| Pixels::new(tensor, format, is_texture)).transpose()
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
