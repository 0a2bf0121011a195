//! Runs a picture through plan, bind and record, on textures and buffers.

use wgpu::util::DeviceExt;
use wgpu::{BufferUsages, TextureFormat, TextureUsages};

use super::picture::extent;
use super::{Case, Picture, Store, read_buffer};
use crate::{Access, Buffers, Error, GpuNorm, Operand, Resource, Result, TextureRange};

/// One mip level of one layer, without the padding of its rows, once the work that was submitted is done.
pub async fn read_texture(
    gpu: &GpuNorm,
    texture: &wgpu::Texture,
    mip_level: u32,
    layer: u32,
) -> Result<Vec<u8>> {
    let size = wgpu::Extent3d {
        depth_or_array_layers: 1,
        ..texture.size().mip_level_size(mip_level, texture.dimension())
    };
    let row = size.width * texture.format().block_copy_size(None).unwrap_or(0);
    let padded = row.next_multiple_of(wgpu::COPY_BYTES_PER_ROW_ALIGNMENT);
    let buffer = gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: Some("gpunorm check"),
        size: u64::from(padded) * u64::from(size.height),
        usage: BufferUsages::COPY_DST | BufferUsages::COPY_SRC,
        mapped_at_creation: false,
    });
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    let origin = wgpu::Origin3d { x: 0, y: 0, z: layer };
    let layout = wgpu::TexelCopyBufferLayout { bytes_per_row: Some(padded), ..Default::default() };
    encoder.copy_texture_to_buffer(
        wgpu::TexelCopyTextureInfo { mip_level, origin, ..texture.as_image_copy() },
        wgpu::TexelCopyBufferInfo { buffer: &buffer, layout },
        size,
    );
    gpu.queue().submit([encoder.finish()]);
    let bytes = read_buffer(gpu, &buffer).await?;
    Ok(bytes.chunks(padded as usize).flat_map(|line| &line[..row as usize]).copied().collect())
}

impl Picture {
    /// Its other mip levels and layers hold zeros.
    fn texture(
        &self,
        gpu: &GpuNorm,
        case: &Case,
        format: TextureFormat,
        usage: TextureUsages,
        bytes: &[u8],
    ) -> wgpu::Texture {
        let [_, height, width, _] = extent(case).map(|size| size as u32);
        // The lower levels' sizes are rounded down.
        let grown = |size: u32| ((size + 1) << self.mip_level) - 1;
        let texture = gpu.device().create_texture(&wgpu::TextureDescriptor {
            label: Some("gpunorm check"),
            size: wgpu::Extent3d {
                width: grown(width),
                height: grown(height),
                depth_or_array_layers: 2 * self.layer + 1,
            },
            mip_level_count: self.mip_level + 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format,
            usage: usage | TextureUsages::COPY_DST,
            view_formats: &[],
        });
        let origin = wgpu::Origin3d { x: 0, y: 0, z: self.layer };
        gpu.queue().write_texture(
            wgpu::TexelCopyTextureInfo {
                mip_level: self.mip_level,
                origin,
                ..texture.as_image_copy()
            },
            bytes,
            wgpu::TexelCopyBufferLayout {
                bytes_per_row: Some(bytes.len() as u32 / height),
                ..Default::default()
            },
            wgpu::Extent3d { width, height, depth_or_array_layers: 1 },
        );
        texture
    }

    /// The worst error as a share of what is allowed, or what went wrong.
    pub async fn on_gpu(&self, case: &Case, gpu: &GpuNorm) -> Result<f64, String> {
        let painted = self.paint(case);
        let (mut layer, mut arrays) = (case.layer(&painted.data), self.arrays(case, &painted));
        if self.is_styled {
            layer = layer.style();
            for operand in [Operand::Scale, Operand::Bias] {
                arrays.insert(operand, bytemuck::cast_slice(&Self::style(case, &painted.data)));
            }
        }
        let run = async {
            let plan = gpu.plan(&layer, &self.tensor(case), case.last_pass())?;
            let (mut results, mut written_texture) = (Vec::new(), None);
            let submit = || {
                let mut given = Vec::<(_, Resource)>::new();
                for desc in
                    plan.operands().filter(|desc| !case.in_place || desc.operand != Operand::Input)
                {
                    let (operand, bytes) =
                        (desc.operand, arrays.get(desc.operand).unwrap_or_default());
                    let resource = if let Some(format) = desc.texture_format() {
                        let (format, usage) = match desc.access {
                            Access::Read => (format, TextureUsages::TEXTURE_BINDING),
                            _ => (
                                format.remove_srgb_suffix(),
                                TextureUsages::STORAGE_BINDING | TextureUsages::COPY_SRC,
                            ),
                        };
                        let texture = self.texture(gpu, case, format, usage, bytes);
                        if operand == Operand::Output {
                            written_texture = Some(texture.clone());
                        }
                        TextureRange::new(&texture, self.mip_level, self.layer).into()
                    } else {
                        let buffer =
                            gpu.device().create_buffer_init(&wgpu::util::BufferInitDescriptor {
                                label: Some("gpunorm check"),
                                contents: bytes,
                                usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC,
                            });
                        results.extend(
                            (desc.access != Access::Read)
                                .then(|| (operand, buffer.clone(), bytes.len())),
                        );
                        (&buffer).into()
                    };
                    if case.in_place && operand == Operand::Output {
                        given.push((Operand::Input, Resource::clone(&resource)));
                    }
                    given.push((operand, resource));
                }
                let mut encoder = gpu.device().create_command_encoder(&Default::default());
                gpu.bind(&plan, &Buffers::from_iter(given))?.record(&mut encoder);
                gpu.queue().submit([encoder.finish()]);
                Ok(())
            };
            gpu.scoped(submit).await?;
            for (operand, buffer, len) in results {
                arrays.insert(operand, &read_buffer(gpu, &buffer).await?[..len]);
            }
            if let Some(texture) = written_texture {
                arrays.insert(
                    Operand::Output,
                    &read_texture(gpu, &texture, self.mip_level, self.layer).await?,
                );
            }
            Ok::<_, Error>(())
        };
        run.await.map_err(|error| error.to_string())?;
        self.verify(case, &painted, &arrays)
    }

    pub fn has_texture(&self) -> bool {
        [self.input, self.output].iter().any(|store| matches!(store, Store::Texture(_)))
    }
}
