//! Encodes a dispatch's uniform block. `shaders/parts/job.wesl` explains the fields.

use super::addressing::Term;
use super::kernel::Role;

/// The numbers of the formula.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Numbers {
    pub eps: f32,
    pub activation: [f32; 2],
    pub momentum: f32,
    pub scale_offset: f32,
}

/// The sizes that a kernel learns when it runs.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sizes {
    pub workgroups: usize,
    pub lead: usize,
    pub group: usize,
    pub teams: usize,
    pub chunks: usize,
    pub rounds: usize,
    pub interleave: usize,
    pub tile: usize,
    pub columns: usize,
    pub patience: usize,
}

pub(super) type Bases = [u32; Role::ALL.len().next_multiple_of(4)];

/// The most workgroups along one dimension of a grid.
pub(super) const GRID_SIDE: usize = 1 << 15;

/// What a device must allow. It has room for 120 terms.
pub(super) const MOST_BYTES: usize = 4096;

pub(super) fn grid(workgroups: usize) -> [u32; 3] {
    let height = workgroups.div_ceil(GRID_SIDE);
    [workgroups.div_ceil(height) as u32, height as u32, 1]
}

/// The casts may wrap: the kernels' sums wrap too, and come out in range.
pub(super) fn encode(
    numbers: Numbers,
    [rows, length]: [usize; 2],
    sizes: Sizes,
    bases: &Bases,
    terms: &[Term],
) -> Vec<u32> {
    let Numbers { eps, activation: [low, high], momentum, scale_offset } = numbers;
    let Sizes {
        workgroups,
        lead,
        group,
        teams,
        chunks,
        rounds,
        interleave,
        tile,
        columns,
        patience,
    } = sizes;
    let mut words = Vec::with_capacity(20 + bases.len() + 8 * terms.len().max(1));
    words.extend([eps, low, high, momentum, 1.0, 0.0].map(f32::to_bits));
    words.extend([workgroups as u32, grid(workgroups)[0]]);
    let counts =
        [rows, length, lead, group, teams, chunks, rounds, interleave, tile, columns, patience];
    words.extend(counts.map(|count| count as u32));
    words.push(scale_offset.to_bits());
    words.extend(bases);
    for &Term { start, divisor, first, size, stride, .. } in terms {
        words.extend([start, divisor, first, size, stride, 0, 0, 0].map(|field| field as u32));
    }
    // WGSL has no empty arrays.
    words.extend(&[0; 8][..if terms.is_empty() { 8 } else { 0 }]);
    words
}
