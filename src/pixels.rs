//! The formats in which a tensor can be an image.

use wgpu::TextureFormat;

use crate::{DType, Error, Operand, Result};

/// Each format with its name in WGSL, the type of its channels, and how many it stores.
#[rustfmt::skip]
pub(crate) const FORMATS: [(TextureFormat, &str, DType, usize); 12] = {
    use {DType::*, TextureFormat::*};
    [
        (R8Unorm, "r8unorm", U8, 1), (Rg8Unorm, "rg8unorm", U8, 2), (Rgba8Unorm, "rgba8unorm", U8, 4),
        (Bgra8Unorm, "bgra8unorm", U8, 4),
        // A storage texture cannot be sRGB, so the kernel encodes.
        (Rgba8UnormSrgb, "rgba8unorm", U8, 4), (Bgra8UnormSrgb, "bgra8unorm", U8, 4),
        (R16Float, "r16float", F16, 1), (Rg16Float, "rg16float", F16, 2), (Rgba16Float, "rgba16float", F16, 4),
        (R32Float, "r32float", F32, 1), (Rg32Float, "rg32float", F32, 2), (Rgba32Float, "rgba32float", F32, 4),
    ]
};

/// How an image's pixels are stored. The layer's channels are its colours, which leave out alpha.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pixels {
    /// An index into [`FORMATS`].
    index: u8,
    pub is_texture: bool,
}

impl Pixels {
    pub fn new(operand: Operand, format: TextureFormat, is_texture: bool) -> Result<Self> {
        let index = FORMATS.iter().position(|own| own.0 == format);
        let index = index.ok_or(Error::PixelFormat { operand, format })? as u8;
        if format.is_srgb() && !is_texture {
            let reason = "can be sRGB only in a texture; the format without `Srgb` normalizes the bytes as they are";
            return Err(Error::Unsupported { operand, reason });
        }
        Ok(Self { index, is_texture })
    }

    pub fn format(self) -> TextureFormat {
        FORMATS[usize::from(self.index)].0
    }

    pub fn storage_name(self) -> &'static str {
        FORMATS[usize::from(self.index)].1
    }

    pub fn dtype(self) -> DType {
        FORMATS[usize::from(self.index)].2
    }

    /// Elements in a pixel.
    pub fn stored(self) -> usize {
        FORMATS[usize::from(self.index)].3
    }

    pub fn colours(self) -> usize {
        self.stored().min(3)
    }

    pub fn has_alpha(self) -> bool {
        self.stored() == 4
    }

    /// Whether blue comes first in memory that no hardware puts in order.
    pub fn is_reversed(self) -> bool {
        self.format() == TextureFormat::Bgra8Unorm && !self.is_texture
    }
}
