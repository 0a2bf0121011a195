//! The textures of one pass, and the checks on them.

use wgpu::{TextureDimension, TextureUsages, TextureViewDimension};

use crate::pixels::Pixels;
use crate::{Error, Operand, Result};

/// One mip level of one layer of a 2-D texture. `&wgpu::Texture` converts to the first of each.
///
/// So does a `&wgpu::TextureView`, if its texture has no others. wgpu does not tell which part a view has,
/// or in which format, so it stands for its texture.
///
/// An input needs `TextureUsages::TEXTURE_BINDING`, and an output `STORAGE_BINDING`.
#[derive(Clone, Debug)]
pub struct TextureRange {
    texture: wgpu::Texture,
    mip_level: u32,
    layer: u32,
    is_view: bool,
}

impl From<&wgpu::Texture> for TextureRange {
    fn from(texture: &wgpu::Texture) -> Self {
        Self::new(texture, 0, 0)
    }
}

impl From<&wgpu::TextureView> for TextureRange {
    fn from(view: &wgpu::TextureView) -> Self {
        Self { is_view: true, ..view.texture().into() }
    }
}

impl TextureRange {
    /// One part of a larger texture.
    pub fn new(texture: &wgpu::Texture, mip_level: u32, layer: u32) -> Self {
        Self { texture: texture.clone(), mip_level, layer, is_view: false }
    }

    /// Fails unless it can be an image of this format and `[width, height]`.
    pub(super) fn check(
        &self,
        operand: Operand,
        pixels: Pixels,
        size: [usize; 2],
        is_gl: bool,
    ) -> Result<()> {
        let (texture, is_written) = (&self.texture, operand == Operand::Output);
        let unsupported = |reason| Err(Error::Unsupported { operand, reason });
        let (levels, layers) = (texture.mip_level_count(), texture.depth_or_array_layers());
        if texture.dimension() != TextureDimension::D2 || texture.sample_count() > 1 {
            return unsupported(
                "must be a 2-D texture with one sample; resolve or copy it into one",
            );
        }
        if self.is_view && (levels > 1 || layers > 1) {
            return unsupported(
                "is a view of an unknown part of its texture; give `TextureRange::new(view.texture(), mip_level, layer)`",
            );
        }
        if self.mip_level >= levels || self.layer >= layers {
            return unsupported("names a mip level or a layer that its texture lacks");
        }
        if is_gl && layers.is_multiple_of(6) && texture.width() == texture.height() {
            return unsupported(
                "is square with a multiple of 6 layers, which OpenGL takes for a cube map; give it another layer",
            );
        }
        let usage = if is_written {
            TextureUsages::STORAGE_BINDING
        } else {
            TextureUsages::TEXTURE_BINDING
        };
        if !texture.usage().contains(usage) {
            return Err(Error::TextureUsage { operand, usage });
        }
        let (described, actual) = (pixels.format(), texture.format());
        // A kernel writes sRGB into a texture that is not.
        if actual != if is_written { described.remove_srgb_suffix() } else { described } {
            return Err(Error::TextureFormat { operand, described, actual });
        }
        let own = texture.size().mip_level_size(self.mip_level, TextureDimension::D2);
        let actual = [own.width as usize, own.height as usize];
        if actual == size {
            Ok(())
        } else {
            Err(Error::TextureSize { operand, described: size, actual })
        }
    }

    /// Fails unless the device can read one of the two while it writes the other.
    pub(super) fn check_apart(&self, other: &Self, is_gl: bool) -> Result<()> {
        let reason = if self.texture != other.texture {
            return Ok(());
        } else if (self.mip_level, self.layer) == (other.mip_level, other.layer) {
            "is the input too, but a texture cannot be worked on in place; write to another"
        } else if is_gl {
            "is in the input's texture, which OpenGL cannot read and write at once; write to another"
        } else {
            return Ok(());
        };
        Err(Error::Unsupported { operand: Operand::Output, reason })
    }

    /// OpenGL reads a layer only from a binding of the whole array.
    pub(super) fn layer_on_gl(&self) -> Option<u32> {
        (self.texture.depth_or_array_layers() > 1).then_some(self.layer)
    }

    pub(super) fn view(&self, of_all_layers: bool) -> wgpu::TextureView {
        self.texture.create_view(&wgpu::TextureViewDescriptor {
            label: Some("gpunorm"),
            dimension: Some(if of_all_layers {
                TextureViewDimension::D2Array
            } else {
                TextureViewDimension::D2
            }),
            base_mip_level: self.mip_level,
            mip_level_count: Some(1),
            base_array_layer: if of_all_layers { 0 } else { self.layer },
            array_layer_count: (!of_all_layers).then_some(1),
            ..Default::default()
        })
    }
}
