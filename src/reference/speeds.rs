//! The timings that `gpunorm check` and the demo page end with.

use super::{Case, Kind};
use crate::{Aliasing, DType, GpuNorm, Layout, Pass, Result, Rig, Strategy, Turns};

/// A table of instance norm, split and fused, beside a copy.
pub async fn speeds(gpu: &GpuNorm) -> Result<String> {
    let rotation = Rig::usual_rotation(gpu);
    let samples = if rotation > 0 { 32 } else { 4 };
    let line = |[case, copy, speed, split, fused]: [&str; 5]| {
        format!("{case:<38} {copy:>9} {speed:>7} {split:>13} {fused:>13}")
    };
    let mut lines = vec![line(["", "copy, µs", "GB/s", "split, copies", "fused, copies"])];
    for (dtype, layout) in [(DType::F32, Layout::Nchw), (DType::F16, Layout::Nhwc)] {
        let case = Case::new(Kind::Instance, dtype, layout, &[samples, 256, 32, 32]);
        let (layer, tensor) = (case.layer_on_buffers(), case.tensor());
        let [split, fused] = [Strategy::Split, Strategy::Fused]
            .map(|strategy| gpu.with_strategy(strategy).plan(&layer, &tensor, Pass::Forward));
        let (split, fused, apart) = (split?, fused?, Aliasing::default());
        let rig = Rig::new(gpu, &split, rotation)?;
        let contenders = [rig.copy()?, rig.bind(&split, &apart)?, rig.bind(&fused, &apart)?];
        let micros = rig.median_micros(&contenders, Turns::rounds(5)).await?;
        let (copy, copies) =
            (micros[0], |index: usize| format!("{:.2}", micros[index] / micros[0]));
        lines.push(line([
            &case.to_string(),
            &format!("{copy:.1}"),
            &format!("{:.1}", 2.0 * tensor.buffer_size() as f64 / copy / 1e3),
            &copies(1),
            &if fused.strategy() == Strategy::Fused { copies(2) } else { "does not fit".into() },
        ]));
    }
    Ok(lines.join("\n"))
}
