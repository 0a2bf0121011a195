//! The alpha of an image, which is one more row of a tile's staged copy, after those of its colours.
#![expect(unsafe_code, reason = "the rows lie in copies that the grids keep")]

use super::grids::Grids;
use super::tile::{COLUMNS, LAYERS};
use super::vector::dispatch;
use crate::Operand;

/// Names the input's alpha where it hides some pixels. An image has no lengths.
pub(super) const ALPHA: Operand = Operand::Lengths;

/// # Safety
/// It must be given where [`Grids::alpha`] has it, and nothing else may touch the row meanwhile.
unsafe fn row<'a>(first: *mut u8, grids: &Grids) -> &'a mut [f32] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts_mut(first.cast(), grids.shape()[COLUMNS]) }
}

/// How many of the input's pixels are not fully transparent.
pub(super) fn count_visible(grids: &Grids) -> usize {
    let alpha = grids.alpha(Operand::Input);
    let in_layer = |layer: usize| {
        // SAFETY: the copy has that layer, and no kernel is running.
        let row = unsafe { row(alpha.first.wrapping_add(layer * alpha.layer), grids) };
        dispatch!(grids.level, _simd => row.iter().map(|&alpha| u32::from(alpha != 0.0)).sum::<u32>())
    };
    (0..grids.shape()[LAYERS]).map(in_layer).sum::<u32>() as usize
}

/// Gives the output the input's alpha if that has any, and else makes it opaque. There is one layer.
pub(super) fn pass_through(grids: &Grids, input_has_alpha: bool) {
    // SAFETY: the two are different copies, and no kernel is running.
    unsafe {
        let output = row(grids.alpha(Operand::Output).first, grids);
        if input_has_alpha {
            output.copy_from_slice(row(grids.alpha(Operand::Input).first, grids));
        } else {
            output.fill(1.0);
        }
    }
}
