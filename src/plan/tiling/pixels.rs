//! Tilings for images, where a vector is a pixel. A team takes neighbouring pixels, and each lane is a colour.

use super::{Partials, Tiler, Tiling, slot_class};
use crate::Operand;
use crate::plan::kernel::{Flag, Shape, Spread};
use crate::plan::limits;
use crate::plan::uniform::Sizes;
use crate::view::Axis;

impl Tiler<'_> {
    fn with_pixels(&self, tiling: Tiling) -> Tiling {
        let sizes = Sizes { columns: self.problem.image_width.unwrap_or(0), ..tiling.sizes };
        Tiling { sizes, flags: tiling.flags.with(Flag::Pixels, true), ..tiling }
    }

    pub(super) fn pixel_reduction(&self) -> Tiling {
        let (frame, workgroup) = (self.columns(), self.target.workgroup());
        let tuning = &self.target.tuning;
        let slots = slot_class(frame.rows.min(tuning.image_slots)).unwrap_or(tuning.image_slots);
        let most = self.rounds(slots * frame.length, limits::MERGED_PARTIALS);
        let team = frame
            .rows
            .div_ceil(slots * most)
            .next_power_of_two()
            .min(workgroup)
            .min(tuning.image_team);
        let batches = frame.rows.div_ceil(team * slots);
        let chunks = batches.div_ceil(most);

        let shape =
            Shape { columns: true, lanes: frame.length, team, slots, ..Shape::single(workgroup) };
        let partials = Partials { lines: frame.samples * chunks, width: frame.length };
        let (teams, rounds) = (partials.lines, batches.div_ceil(chunks));
        let sizes = Sizes { teams, chunks, rounds, interleave: 1, ..Sizes::default() };
        self.with_pixels(Tiling { partials, ..Tiling::of_teams(frame, shape, sizes) })
    }

    pub(super) fn pixel_normalize(&self) -> Tiling {
        let (size, tuning, workgroup) =
            (self.piece.size, &self.target.tuning, self.target.workgroup());
        let (lanes, slots) = (size.width(), tuning.normalize_slots.max(4));
        let interleave = size.outer.div_ceil(slots).min(tuning.side_by_side);
        let batches = size.outer.div_ceil(slots * interleave);
        let chunks = batches.div_ceil(self.rounds(slots * lanes, tuning.rounds));

        let frame = self.runs_of(size.sample_len());
        let (teams, rounds) = (frame.rows * chunks, batches.div_ceil(chunks));
        let workgroups = (teams * interleave).div_ceil(workgroup);
        let sizes = Sizes { workgroups, teams, chunks, rounds, interleave, ..Sizes::default() };
        self.with_pixels(Tiling::new(
            frame,
            Shape { lanes, slots, ..Shape::single(workgroup) },
            sizes,
        ))
    }

    /// How a tensor is reached. An output that is narrower than a word is written in bundles of pixels, if
    /// each is sure to be whole words.
    pub fn pixel_spread(&self, operand: Operand) -> Spread {
        let (desc, whole) = (self.problem.need(operand), self.piece.whole);
        if desc.pixels.is_some_and(|pixels| pixels.is_texture || pixels.has_alpha()) {
            return Spread::Pixel;
        }
        let (bundle, colours) = (4 / desc.element_size(), whole.size.width());
        let (channel, mut others) = desc.view.of_pixels(whole);
        let Some(Axis { size, stride }) = others.next() else { return Spread::Channels };
        let first = self.piece.first / colours;
        // A bundle starts at every so many pixels from the start of a sample's part of the piece.
        let starts =
            if self.piece.size.samples > 1 { first | self.piece.size.outer } else { first };
        let steps = others.fold(desc.view.offset | starts, |all, axis| all | size | axis.stride);
        match (stride, channel) {
            _ if operand != Operand::Output || bundle == 1 || !steps.is_multiple_of(bundle) => {
                Spread::Channels
            }
            (1, plane) if plane.is_multiple_of(bundle) => Spread::Planar,
            (pixel, 1) if pixel == colours => Spread::Interleaved,
            _ => Spread::Channels,
        }
    }
}
