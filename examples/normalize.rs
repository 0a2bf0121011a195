//! Instance norm on a `Vec<f32>`, on whatever adapter there is.

use gpunorm::{DType, GpuNorm, Layer, TensorDesc};

fn main() -> gpunorm::Result<()> {
    let gpu = GpuNorm::new()?;
    let tensor = TensorDesc::nchw(DType::F32, [1, 2, 2, 2]);
    let layer = Layer::instance().scale([1.0, 2.0]).bias([0.0, 10.0]);
    let x = vec![1.0f32, 2.0, 3.0, 4.0, 10_001.0, 10_002.0, 10_003.0, 10_004.0];
    let y = gpu.normalize_blocking(&layer, &tensor, &x)?;
    println!("on {}\n{x:?}\n{y:.4?}", gpu.device().adapter_info().name);
    Ok(())
}
