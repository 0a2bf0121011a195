//! Instance-norm and batch-norm inference layers from real models.

use gpunorm::{DType, Layout};

use crate::case::{Case, Kind};

const WORKLOADS: [(&str, Kind, &[usize]); 8] = [
    ("arm", Kind::Instance, &[1, 32, 256, 192]),
    ("wav2vec2", Kind::Instance, &[1, 512, 31999]),
    ("style-transfer", Kind::Instance, &[1, 32, 720, 1280]),
    ("cyclegan", Kind::Instance, &[16, 256, 64, 64]),
    ("unet-3d", Kind::Instance, &[2, 32, 128, 128, 128]),
    ("tiny", Kind::Instance, &[1, 64, 32, 32]),
    ("resnet", Kind::Batch, &[32, 256, 56, 56]),
    ("resnet-last", Kind::Batch, &[256, 2048, 7, 7]),
];

/// Each workload in f32 and f16 and in both layouts, with its name.
pub fn workloads() -> impl Iterator<Item = (String, Case)> {
    let forms = [DType::F32, DType::F16]
        .map(|dtype| [(dtype, Layout::Nchw, "nchw"), (dtype, Layout::Nhwc, "nhwc")])
        .concat();
    WORKLOADS.into_iter().flat_map(move |(name, kind, shape)| {
        forms.clone().into_iter().map(move |(dtype, layout, label)| {
            (format!("{name}-{dtype}-{label}"), Case::new(kind, dtype, layout, shape))
        })
    })
}
