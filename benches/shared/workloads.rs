//! Layers from real models.

use gpunorm::{Activation, DType, Layout};

use crate::case::{Case, Kind};

const WORKLOADS: [(&str, Kind, &[usize]); 13] = [
    ("arm", Kind::Instance, &[1, 32, 256, 192]),
    ("wav2vec2", Kind::Instance, &[1, 512, 31999]),
    ("style-transfer", Kind::Instance, &[1, 32, 720, 1280]),
    ("cyclegan", Kind::Instance, &[16, 256, 64, 64]),
    ("unet-3d", Kind::Instance, &[2, 32, 128, 128, 128]),
    ("tiny", Kind::Instance, &[1, 64, 32, 32]),
    ("resnet", Kind::Batch, &[32, 256, 56, 56]),
    ("resnet-last", Kind::Batch, &[256, 2048, 7, 7]),
    ("resnet-training", Kind::BatchTraining, &[32, 256, 56, 56]),
    ("diffusion", Kind::Group(32), &[2, 320, 64, 64]),
    ("vae", Kind::Group(32), &[1, 128, 512, 512]),
    ("transformer", Kind::Layer(-1), &[32768, 768]),
    ("llm", Kind::Rms(-1), &[8192, 4096]),
];

/// Each workload in these types and in each layout that it has, with its name.
pub fn in_types(types: &[DType]) -> Vec<(String, Case)> {
    let mut all = Vec::new();
    for (name, kind, shape) in WORKLOADS {
        let layouts = [(Layout::Nchw, "nchw"), (Layout::Nhwc, "nhwc")];
        let activation =
            if let Kind::Group(_) = kind { Activation::Silu } else { Activation::Identity };
        for &dtype in types {
            for &(layout, label) in &layouts[..if shape.len() > 2 { 2 } else { 1 }] {
                let case = Case { activation, ..Case::new(kind, dtype, layout, shape) };
                all.push((format!("{name}-{dtype}-{label}"), case));
            }
        }
    }
    all
}

/// Instance norm and batch-norm inference, in f32 and f16.
pub fn workloads() -> impl Iterator<Item = (String, Case)> {
    let all = in_types(&[DType::F32, DType::F16]).into_iter();
    all.filter(|(_, case)| matches!(case.kind, Kind::Instance | Kind::Batch))
}
