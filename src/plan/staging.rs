//! Fits a dispatch to a device with few bindings, by passing some of its arrays through the scratch.

use super::Target;
use super::addressing::Frame;
use super::kernel::{Format, Role, Stage};
use super::memory::{Array, Location, Scratch};
use super::step::{Builder, Step};
use super::tiling::Tiling;

/// Pieces are halved until their copies take no more than this, if they can be.
pub(super) const MOST_STAGED_BYTES: usize = 32 << 20;

/// Copies of a dispatch's arrays into the scratch, and of those that it writes out again.
#[derive(Default)]
pub(super) struct Staging {
    pub before: Vec<Step>,
    pub after: Vec<Step>,
    /// What the tensors among them take.
    pub tensor_bytes: usize,
}

impl Staging {
    /// Moves the smallest arrays until the rest and the scratch have a binding each.
    pub fn new(builder: &mut Builder, scratch: &mut Scratch, target: &Target) -> Self {
        let mut staging = Self::default();
        while builder.binding_count() > target.storage_buffers() {
            let smallest = builder
                .arrays()
                .filter_map(|array| Some((array.bytes()?, array)))
                .min_by_key(|own| own.0);
            let (bytes, array) =
                smallest.map(|(bytes, array)| (bytes, array.clone())).expect("there are several");
            let words = bytes.div_ceil(4);
            let (staged, is_tensor) = (
                scratch.push(Format::WORD, words),
                matches!(&array, Array::Operand(own) if own.operand.is_tensor()),
            );
            let is_written = builder.move_to_scratch(&array, staged.origin * 4);

            let home = Location { array, format: Format::WORD, origin: 0 };
            let copy = |source: &Location, destination: &Location| {
                let lanes = if words.is_multiple_of(4) { 4 } else { 1 };
                let mut copy =
                    Builder::new(Stage::Copy, Tiling::flat(Frame::flat(words), lanes, target));
                copy.tensor(Role::Source, source.clone(), None::<[_; 0]>, false);
                copy.tensor(Role::Destination, destination.clone(), None::<[_; 0]>, true);
                let step = copy.finish(target);
                Step { bytes_moved: if is_tensor { step.bytes_moved } else { 0 }, ..step }
            };
            // Also a result, whose window has bytes that must stay as they are.
            staging.before.push(copy(&home, &staged));
            staging.after.extend(is_written.then(|| copy(&staged, &home)));
            staging.tensor_bytes += if is_tensor { bytes } else { 0 };
        }
        staging
    }
}
