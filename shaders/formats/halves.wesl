// What the 16-bit formats share: a quad is two words.

import package::parts::variant::{Bits, Mask, QUADS};

const LANES_PER_WORD = 2u;

alias QuadWords = array<vec2u, QUADS>;

fn quad_words(bits: Bits, quad: u32) -> vec2u {
    return select(bits.xy, bits.zw, quad == 1u);
}

fn join_quads(words: QuadWords) -> Bits {
    return Bits(words[0], words[QUADS - 1u]);
}

// Packs the upper half of each lane.
fn join_upper_halves(lanes: vec4u) -> vec2u {
    return (lanes.xz >> vec2(16u)) | (lanes.yw & vec2(0xffff0000u));
}

// All ones in the chosen lanes.
fn lane_bits(lanes: Mask) -> Bits {
    var words: QuadWords;
    for (var quad = 0u; quad < QUADS; quad++) {
        words[quad] = join_upper_halves(select(vec4(0u), vec4(0xffff0000u), lanes[quad]));
    }
    return join_quads(words);
}
