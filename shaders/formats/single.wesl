// f32 storage. Like the other formats, it converts between bits in memory and quads of `f32`.

import package::parts::variant::{Bits, Mask, Vector};

const LANES_PER_WORD = 1u;

fn widen(bits: Bits, quad: u32) -> vec4f {
    return bitcast<vec4f>(bits);
}

fn narrow(values: Vector) -> Bits {
    return bitcast<Bits>(values[0]);
}

// All ones in the chosen lanes.
fn lane_bits(lanes: Mask) -> Bits {
    return select(Bits(), Bits(0xffffffffu), lanes[0]);
}
