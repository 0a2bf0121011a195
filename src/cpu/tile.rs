//! Coefficients for each element of a tile, where they change within a vector.

use super::cache::aligned_zeros;
use super::segments::Statistics;
use super::vector::{Cyclic, LANES};
use crate::geometry::Piece;

/// The five fields of [`Statistics`], the scale and the bias.
pub(super) const ARRAYS: usize = 7;
/// The most elements in a tile of short segments.
pub(super) const SHORT_TILE: usize = 512;

/// The length of the rows in which a columns segment is walked: whole pixels, and if that is not
/// too long, enough whole vectors to keep the loop over them busy.
pub(super) fn tile_len(piece: &Piece) -> usize {
    let (channels, pixels) = (piece.size.channels(), piece.size.outer);
    let whole_vectors = LANES >> channels.trailing_zeros().min(LANES.ilog2());
    let least = if channels * whole_vectors <= 2048 || pixels >= 128 { whole_vectors } else { 1 };
    // Setting a tile up costs as much as using it several times.
    channels
        * 256usize.div_ceil(channels).min(pixels.div_ceil(16)).next_multiple_of(least).min(pixels)
}

pub(super) struct Tile {
    values: Vec<f32>,
    folds: bool,
}

impl Tile {
    /// With `folds`, the scale and the bias are part of the statistics, and nothing else is needed.
    pub fn new(folds: bool) -> Self {
        Self { values: Vec::new(), folds }
    }

    pub const fn used(folds: bool) -> usize {
        if folds { 3 } else { ARRAYS }
    }

    /// Arrays of `len` zeros, aligned at index `aligned`. Those that are not used are empty.
    #[inline(always)]
    pub fn arrays(&mut self, len: usize, aligned: usize) -> [&mut [f32]; ARRAYS] {
        let stride = len.next_multiple_of(LANES);
        let all = aligned_zeros(&mut self.values, Self::used(self.folds) * stride, aligned);
        let mut arrays = all.chunks_exact_mut(stride).map(|array| &mut array[..len]);
        std::array::from_fn(|_| arrays.next().unwrap_or_default())
    }

    /// Lays out the arrays of a columns segment from each channel's number and statistics.
    #[inline(always)]
    pub fn fill(
        &mut self,
        piece: &Piece,
        sets: &[Statistics],
        aligned: usize,
        of: impl Fn(usize, Statistics) -> [f32; ARRAYS],
    ) -> [Cyclic<'_>; ARRAYS] {
        let (size, used) = (piece.size, Self::used(self.folds));
        let mut arrays = self.arrays(tile_len(piece) + LANES, aligned);
        let each_channels_set =
            sets[..size.groups].iter().flat_map(|set| std::iter::repeat_n(*set, size.group));
        each_channels_set.enumerate().for_each(|(channel, set)| {
            for (array, value) in arrays.iter_mut().zip(of(channel, set)).take(used) {
                array[channel] = value;
            }
        });
        arrays.map(|array| {
            repeat_start(array, size.channels());
            Cyclic(array)
        })
    }
}

/// Fills a slice with copies of its first `len` values.
pub(super) fn repeat_start(values: &mut [f32], mut len: usize) {
    while len < values.len() {
        let more = len.min(values.len() - len);
        values.copy_within(..more, len);
        len += more;
    }
}
