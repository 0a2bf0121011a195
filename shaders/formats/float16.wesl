// f16 storage, without the `SHADER_F16` feature.
//
// `pack2x16float` truncates on AMD and Direct3D, and out of range it may spoil the other half of the
// word. So values are first rounded in f32, and only those that fit are packed.

import package::kernel::job;
import package::parts::float::{is_nan, kept_apart, magnitude_bits, INFINITY_BITS};
import package::parts::variant::{Bits, Vector, LANES_IN_USE, QUADS};
import super::halves::{join_quads, join_upper_halves, quad_words, QuadWords};
@publish import super::halves::{lane_bits, LANES_PER_WORD};

fn widen(bits: Bits, quad: u32) -> vec4f {
    let words = quad_words(bits, quad);
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

const SMALLEST_NORMAL_BITS = 0x38800000u;
const ROUNDS_TO_INFINITY_BITS = 0x477ff000u;
// Adding 1.5 * 2^13 times a value's power of two pushes out the 13 bits that f16 lacks, and the
// addition rounds them to nearest even.
const SHIFT = 12288.0;

fn power_of_two(x: vec4f) -> vec4f {
    return bitcast<vec4f>(max(bitcast<vec4u>(x) & vec4(INFINITY_BITS), vec4(SMALLEST_NORMAL_BITS)));
}

fn shifted(x: vec4f) -> vec4f {
    return kept_apart(fma(power_of_two(x), vec4(SHIFT), x));
}

// The compiler would cancel the shift if it knew both factors.
fn rounded(x: vec4f) -> vec4f {
    return select(vec4(0.0), fma(power_of_two(x), vec4(-SHIFT * job.one), shifted(x)), LANES_IN_USE);
}

fn pack(x: vec4f) -> vec2u {
    return vec2(pack2x16float(x.xy), pack2x16float(x.zw));
}

// An extent is the largest shifted value. Using those twice also stops the compiler from regrouping
// the two sums that round.
fn extent(so_far: u32, x: vec4f) -> u32 {
    let lanes = select(vec4(0u), bitcast<vec4u>(shifted(x)), LANES_IN_USE);
    return max(max(max(max(so_far, lanes.x), lanes.y), lanes.z), lanes.w);
}

// Whether all values were numbers below 2^15.
fn is_usual(extent: u32) -> bool {
    return extent < 0x4d800000u;
}

// Right if the extent `is_usual`.
fn narrow_usual(values: Vector) -> Bits {
    var words: QuadWords;
    for (var quad = 0u; quad < QUADS; quad++) {
        words[quad] = pack(rounded(values[quad]));
    }
    return join_quads(words);
}

fn narrow(values: Vector) -> Bits {
    var words: QuadWords;
    for (var quad = 0u; quad < QUADS; quad++) {
        let x = values[quad];
        let fits = magnitude_bits(x) < vec4(ROUNDS_TO_INFINITY_BITS);
        let infinity = (bitcast<vec4u>(x) & vec4(0x80000000u)) | vec4(0x7c000000u);
        let special = select(select(infinity, vec4(0x7e000000u), is_nan(x)), vec4(0u), fits);
        words[quad] = pack(select(vec4(0.0), rounded(x), fits)) | join_upper_halves(special);
    }
    return join_quads(words);
}
