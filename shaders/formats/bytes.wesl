// u8 storage: a quad is one word. Results round to nearest and saturate, and NaN becomes 0.

import package::parts::float::is_nan;
import package::parts::variant::{Bits, Mask, Vector, LANES_IN_USE, QUADS};

const LANES_PER_WORD = 4u;
const SHIFTS = vec4(0u, 8u, 16u, 24u);

fn widen(bits: Bits, quad: u32) -> vec4f {
    return vec4f((vec4(select(bits.x, bits.y, quad == 1u)) >> SHIFTS) & vec4(0xffu));
}

fn saturated(x: vec4f) -> vec4f {
    return select(round(clamp(x, vec4(0.0), vec4(255.0))), vec4(0.0), is_nan(x));
}

fn join(bytes: vec4u) -> u32 {
    let placed = select(vec4(0u), bytes << SHIFTS, LANES_IN_USE);
    return placed.x | placed.y | placed.z | placed.w;
}

fn narrow(values: Vector) -> Bits {
    var bits: Bits;
    for (var quad = 0u; quad < QUADS; quad++) {
        bits[quad] = join(vec4u(saturated(values[quad])));
    }
    return bits;
}

// All ones in the chosen lanes.
fn lane_bits(lanes: Mask) -> Bits {
    var bits: Bits;
    for (var quad = 0u; quad < QUADS; quad++) {
        bits[quad] = join(select(vec4(0u), vec4(0xffu), lanes[quad]));
    }
    return bits;
}
