//! The uniform block of one dispatch. `shaders/parts/job.wgsl` explains the fields.

use bytemuck::{Pod, Zeroable};

use crate::tensor::MAX_STRIDED_AXES;

/// The ways in which a kernel reaches the caller's buffers.
pub(crate) mod port {
    pub const INPUT: usize = 0;
    pub const RESIDUAL: usize = 1;
    pub const GRADIENT: usize = 2;
    pub const RESULT: usize = 3;
    pub const SECOND_RESULT: usize = 4;
    pub const COUNT: usize = 5;
}

/// What `publish.wgsl` makes of a table entry.
#[derive(Clone, Copy)]
pub(crate) enum Published {
    Zeros,
    Words,
    BiasGradient,
    ScaleGradient,
    RunningMean,
    RunningUnbiasedVariance,
    RunningBiasedVariance,
}

macro_rules! uniform_structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name { $(pub $field: $type),* }
    )*};
}

uniform_structs! {
    Piece {
        lead: u32, end: u32, shift: u32, shift_samples: u32,
        samples: u32, outer: u32, channels: u32, inner: u32,
    }
    Sets {
        group: u32, per_sample: u32, per_row: u32, moments_at: u32,
        sums_at: u32, mean_at: u32, var_at: u32, unused: u32,
    }
    Parameter { at: u32, per_sample: u32, value: f32, unused: u32 }
    Lengths { at: u32, positions: u32, first_position: u32, along_outer: u32 }
    Tiling {
        workgroups: u32, team: u32, chunks: u32, rounds: u32,
        runs: u32, run_length: u32, skipped_runs: u32, period: u32,
        tile_units: u32, seams_apart: u32, partials_at: u32, keeps_partials: u32,
        keeps_sets: u32, patience: u32, grid_width: u32, unused: u32,
    }
    Merge {
        results: u32, results_per_row: u32, parts: u32, span: u32,
        results_at: u32, result_stride: u32, accumulates: u32, unused: u32,
    }
    Axis { size: u32, stride: u32, start: u32, unused: u32 }
    Addressing { base: u32, rank: u32, unused: [u32; 2], axes: [Axis; MAX_STRIDED_AXES] }
    Transfer { count: u32, at: u32, format: u32, factor: f32 }
    Job {
        eps: f32, activation_low: f32, activation_high: f32, zero: u32,
        piece: Piece, sets: Sets, scale: Parameter, bias: Parameter, lengths: Lengths,
        tiling: Tiling, merge: Merge,
        transfers: [Transfer; port::COUNT], ports: [Addressing; port::COUNT],
    }
}
