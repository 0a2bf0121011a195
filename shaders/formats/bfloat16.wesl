// bf16 storage: the upper half of an f32, rounded to nearest even.

import package::parts::float::is_nan;
import package::parts::variant::{Bits, Vector, LANES_IN_USE, QUADS};
import super::halves::{join_quads, join_upper_halves, quad_words, QuadWords};
@publish import super::halves::{lane_bits, LANES_PER_WORD};

fn widen(bits: Bits, quad: u32) -> vec4f {
    let words = quad_words(bits, quad);
    return bitcast<vec4f>(vec4(words << vec2(16u), words & vec2(0xffff0000u)).xzyw);
}

// The carry can turn a NaN into a number.
fn rounded(x: vec4f) -> vec4u {
    let bits = bitcast<vec4u>(x);
    return select(vec4(0u), bits + ((bits >> vec4(16u)) & vec4(1u)) + 0x7fffu, LANES_IN_USE);
}

// An extent is a sum that NaN spoils. Taking lanes in pairs halves its cost.
fn extent(so_far: u32, x: vec4f) -> u32 {
    let lanes = select(vec4(1.0), x, LANES_IN_USE);
    return bitcast<u32>(fma(lanes.x, lanes.y, fma(lanes.z, lanes.w, bitcast<f32>(so_far))));
}

fn is_usual(extent: u32) -> bool {
    return !is_nan(vec4(bitcast<f32>(extent))).x;
}

// Right if the extent `is_usual`.
fn narrow_usual(values: Vector) -> Bits {
    var words: QuadWords;
    for (var quad = 0u; quad < QUADS; quad++) {
        words[quad] = join_upper_halves(rounded(values[quad]));
    }
    return join_quads(words);
}

fn narrow(values: Vector) -> Bits {
    var words: QuadWords;
    for (var quad = 0u; quad < QUADS; quad++) {
        words[quad] = join_upper_halves(select(rounded(values[quad]), vec4(0x7fc00000u), is_nan(values[quad])));
    }
    return join_quads(words);
}
