//! Normalizes a large image tile by tile. The tiles share merged statistics, so no seams show.

use gpunorm::{DType, GpuNorm, Layer, Moments, Pass, Slices, TensorDesc};

const HEIGHT: usize = 1500;
const WIDTH: usize = 2000;
const TILE: usize = 512;

fn main() -> gpunorm::Result<()> {
    let (gpu, layer) = (GpuNorm::new()?, Layer::instance());
    // The image gets brighter downwards, so each tile alone has a different mean.
    let mut image: Vec<f32> =
        (0..HEIGHT * WIDTH * 3).map(|index| (index / (WIDTH * 3) + index % 7) as f32).collect();
    let whole = gpu.normalize_blocking(
        &layer,
        &TensorDesc::nhwc(DType::F32, [1, HEIGHT, WIDTH, 3]),
        &image,
    )?;

    let mut tiles = Vec::new();
    for top in (0..HEIGHT).step_by(TILE) {
        for left in (0..WIDTH).step_by(TILE) {
            let tile = TensorDesc::nhwc(
                DType::F32,
                [1, TILE.min(HEIGHT - top), TILE.min(WIDTH - left), 3],
            );
            tiles.push(
                tile.strides((top * WIDTH + left) * 3, [HEIGHT * WIDTH * 3, WIDTH * 3, 3, 1]),
            );
        }
    }

    let mut statistics = [Moments::default(); 3];
    for tile in &tiles {
        let mut own = [Moments::default(); 3];
        gpu.run_blocking(
            &layer,
            tile,
            Pass::Statistics,
            Slices::new(&image).statistics_out(&mut own),
        )?;
        for (all, own) in statistics.iter_mut().zip(own) {
            *all = all.merge(own)?;
        }
    }
    for tile in &tiles {
        gpu.run_blocking(
            &layer,
            tile,
            Pass::Normalize,
            Slices::in_place(&mut image).statistics(&statistics),
        )?;
    }

    let worst =
        image.iter().zip(&whole).map(|(tiled, whole)| (tiled - whole).abs()).fold(0.0, f32::max);
    println!("{} tiles differ from the whole image by at most {worst:e}", tiles.len());
    Ok(())
}
