//! The textures of one pass, and the checks on them.

use wgpu::{TextureDimension, TextureUsages, TextureViewDimension};

use crate::pixels::Pixels;
use crate::{Error, Operand, Result};

/// One mip level of one layer of a 2-D texture. `&wgpu::Texture` and `&wgpu::TextureView` convert to it.
///
/// An input needs `TextureUsages::TEXTURE_BINDING`, and an output `STORAGE_BINDING`. wgpu does not tell
/// which part of its texture a view has, so that part must be the one that the tensor describes.
#[derive(Clone, Debug)]
pub struct TextureRange {
    texture: wgpu::Texture,
    part: Part,
}

#[derive(Clone, Debug)]
enum Part {
    Known { mip_level: u32, layer: u32 },
    View(wgpu::TextureView),
}

impl From<&wgpu::Texture> for TextureRange {
    fn from(texture: &wgpu::Texture) -> Self {
        Self::new(texture, 0, 0)
    }
}

impl From<&wgpu::TextureView> for TextureRange {
    fn from(view: &wgpu::TextureView) -> Self {
        let texture = view.texture().clone();
        Self { texture, part: Part::View(view.clone()) }
    }
}

impl TextureRange {
    /// One part of a larger texture.
    pub fn new(texture: &wgpu::Texture, mip_level: u32, layer: u32) -> Self {
        Self { texture: texture.clone(), part: Part::Known { mip_level, layer } }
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
        let usage = if is_written {
            TextureUsages::STORAGE_BINDING
        } else {
            TextureUsages::TEXTURE_BINDING
        };
        if !texture.usage().contains(usage) {
            return Err(Error::TextureUsage { operand, usage });
        }
        let (described, actual) = (pixels.format(), texture.format());
        let is_view = matches!(self.part, Part::View(_));
        // A view may see its texture as sRGB or not, and a kernel writes sRGB into one that is not.
        let may_differ = (is_written || is_view)
            && described.remove_srgb_suffix() == actual.remove_srgb_suffix();
        if described != actual && !may_differ {
            return Err(Error::TextureFormat { operand, described, actual });
        }
        let size_of = |level| {
            let own = texture.size().mip_level_size(level, TextureDimension::D2);
            [own.width as usize, own.height as usize]
        };
        let level = match self.part {
            Part::Known { mip_level, layer } if mip_level >= levels || layer >= layers => {
                return unsupported("names a mip level or a layer that its texture lacks");
            }
            Part::Known { mip_level, .. } => mip_level,
            Part::View(_) => (0..levels).find(|&level| size_of(level) == size).unwrap_or(0),
        };
        if size_of(level) != size {
            return Err(Error::TextureSize { operand, described: size, actual: size_of(level) });
        }
        match is_gl && layers > 1 {
            true if is_view && !is_written => unsupported(
                "is a view of an array, which OpenGL cannot read; give `TextureRange::new(texture, mip_level, layer)`",
            ),
            true if layers.is_multiple_of(6) && texture.width() == texture.height() => unsupported(
                "is square with a multiple of 6 layers, which OpenGL takes for a cube map; give it another layer",
            ),
            _ => Ok(()),
        }
    }

    /// Whether the two may be the same part, or be parts that the device cannot read and write at once.
    pub(super) fn clashes_with(&self, other: &Self, is_gl: bool) -> bool {
        self.texture == other.texture
            && match (&self.part, &other.part) {
                (
                    Part::Known { mip_level, layer },
                    Part::Known { mip_level: level, layer: other },
                ) => is_gl || (mip_level, layer) == (level, other),
                _ => true,
            }
    }

    /// OpenGL reads a layer only from a binding of the whole array.
    pub(super) fn layer_on_gl(&self) -> Option<u32> {
        match self.part {
            Part::Known { layer, .. } if self.texture.depth_or_array_layers() > 1 => Some(layer),
            _ => None,
        }
    }

    pub(super) fn view(&self, of_all_layers: bool) -> wgpu::TextureView {
        match self.part {
            Part::View(ref view) => view.clone(),
            Part::Known { mip_level, layer } => {
                self.texture.create_view(&wgpu::TextureViewDescriptor {
                    label: Some("gpunorm"),
                    dimension: Some(if of_all_layers {
                        TextureViewDimension::D2Array
                    } else {
                        TextureViewDimension::D2
                    }),
                    base_mip_level: mip_level,
                    mip_level_count: Some(1),
                    base_array_layer: if of_all_layers { 0 } else { layer },
                    array_layer_count: (!of_all_layers).then_some(1),
                    ..Default::default()
                })
            }
        }
    }
}
