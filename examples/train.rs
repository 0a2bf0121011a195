//! Learns a layer norm's scale and bias by gradient descent.

use gpunorm::{DType, GpuNorm, Gradients, Layer, Moments, Pass, Slices, TensorDesc};

const ROWS: usize = 256;
const WIDTH: usize = 4;
const LEARNING_RATE: f32 = 0.4;

fn main() -> gpunorm::Result<()> {
    let gpu = GpuNorm::new()?;
    let tensor = TensorDesc::nchw(DType::F32, [ROWS, WIDTH]);
    let x: Vec<f32> = (0..ROWS * WIDTH).map(|index| ((index * index) as f32).sin()).collect();
    let teacher = Layer::layer(-1).scale([2.0, -1.0, 0.5, 3.0]).bias([1.0, 0.0, -2.0, 0.25]);
    let target = gpu.normalize_blocking(&teacher, &tensor, &x)?;

    let (mut scale, mut bias) = ([1.0f32; WIDTH], [0.0f32; WIDTH]);
    let (mut y, mut saved) = (vec![0.0; x.len()], vec![Moments::default(); ROWS]);
    for step in 0..=20 {
        let layer = Layer::layer(-1).scale(scale).bias(bias);
        let slices = Slices::new(&x).output(&mut y).statistics_out(&mut saved);
        gpu.run_blocking(&layer, &tensor, Pass::ForwardWithStatistics, slices)?;

        // The loss is half the squared error of a row, averaged over the rows.
        let errors = || y.iter().zip(&target).map(|(y, target)| y - target);
        let loss = errors().map(|error| error * error).sum::<f32>() / (2 * ROWS) as f32;
        let grad_y: Vec<f32> = errors().map(|error| error / ROWS as f32).collect();
        if step % 4 == 0 {
            println!("step {step:2}: loss {loss:.2e}");
        }

        let (mut grad_scale, mut grad_bias) = ([0.0; WIDTH], [0.0; WIDTH]);
        let wanted = Gradients { scale: true, bias: true, ..Gradients::default() };
        let slices = Slices::new(&x)
            .statistics(&saved)
            .grad_output(&grad_y)
            .grad_scale(&mut grad_scale)
            .grad_bias(&mut grad_bias);
        gpu.run_blocking(&layer, &tensor, Pass::Backward(wanted), slices)?;
        for channel in 0..WIDTH {
            scale[channel] -= LEARNING_RATE * grad_scale[channel];
            bias[channel] -= LEARNING_RATE * grad_bias[channel];
        }
    }
    println!("scale {scale:.3?}, bias {bias:.3?}");
    Ok(())
}
