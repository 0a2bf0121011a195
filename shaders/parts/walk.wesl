// A team's way through its chunk of the tensor, and the vectors that it loads on the way.
//
// Loads have no branch, so that all of a batch are in flight at once. A slot past the end of the
// chunk loads the set's first vector again, and is masked out.

import package::operands::{addend, grad_output, grad_sum, input, lengths, position, residual};
import super::job::Site;
import super::variant::{Bits, Mask, LANES, QUADS, SLOTS, TEAM};

// So many slots are within the chunk for every member, and need no mask.
override FULL_SLOTS: u32;

struct Walk {
    // The set's first vector, and the lane of its first element.
    origin: Site,
    origin_lane: u32,
    // This member's next vector, and the step from one member's to the next's.
    site: Site,
    step: Site,
    // Vectors in the chunk, and from this member's next one to the end.
    vectors: u32,
    left: i32,
    // Elements of the chunk that are not in whole vectors.
    edge_elements: u32,
}

// One vector of each tensor that the pass reads.
struct Slot {
    site: Site,
    exists: bool,
    // The lanes that are in the run and are not padding or transparent.
    valid: Mask,
    input: Bits,
    @if(addend) addend: Bits,
    @if(residual) residual: Bits,
    @if(backward) grad_output: Bits,
    @if(grad_sum) grad_sum: Bits,
}

alias Batch = array<Slot, SLOTS>;

fn fetch_lanes(site: Site, exists: bool, inside: Mask) -> Slot {
    var slot: Slot;
    slot.site = site;
    slot.exists = exists;
    slot.valid = inside;
    slot.input = input::fetch(site);
    @if(addend) { slot.addend = addend::fetch(site); }
    @if(residual) { slot.residual = residual::fetch(site); }
    @if(backward) { slot.grad_output = grad_output::fetch(site); }
    @if(grad_sum) { slot.grad_sum = grad_sum::fetch(site); }
    @if(lengths) for (var quad = 0u; quad < QUADS; quad++) {
        slot.valid[quad] &= position::addresses(site, quad) < lengths::load_words(site, quad);
    }
    @if(masks && input_alpha) { slot.valid[0] &= vec4(input::is_visible(slot.input)); }
    return slot;
}

fn fetch(site: Site, exists: bool) -> Slot {
    var inside: Mask;
    for (var quad = 0u; quad < QUADS; quad++) {
        inside[quad] = vec4(exists);
    }
    return fetch_lanes(site, exists, inside);
}

fn has_vector(walk: Walk, slot: u32) -> bool {
    return (slot < FULL_SLOTS) | (i32(slot * TEAM) < walk.left);
}

fn site_of(walk: Walk, slot: u32) -> Site {
    return select(walk.origin, walk.site + slot * TEAM * walk.step, has_vector(walk, slot));
}

fn fetch_batch(walk: Walk) -> Batch {
    var batch: Batch;
    for (var slot = 0u; slot < SLOTS; slot++) {
        batch[slot] = fetch(site_of(walk, slot), has_vector(walk, slot));
    }
    return batch;
}

fn after_batch(walk: Walk) -> Walk {
    var next = walk;
    next.site += SLOTS * TEAM * walk.step;
    next.left -= i32(SLOTS * TEAM);
    return next;
}

// How many of the team's members have a vector in this slot of the first batch.
fn vectors_in(slot: u32, walk: Walk) -> u32 {
    return select(clamp(walk.vectors, slot * TEAM, slot * TEAM + TEAM) - slot * TEAM, TEAM, slot < FULL_SLOTS);
}

// How many elements of one set there are in this many vectors.
fn elements_in(vectors: u32) -> u32 {
    @if(columns) return vectors;
    @else return vectors * LANES;
}
