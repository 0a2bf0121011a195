// 16-bit storage: a unit is two quads, each packed into two words.

const LANES = 8u;

fn unpack(unit: Unit, quad: u32) -> vec4<f32> {
    return widen(select(unit.xy, unit.zw, quad == 1u));
}

fn pack(low: vec4<f32>, high: vec4<f32>) -> Unit {
    return Unit(narrow(low), narrow(high));
}

fn join_halves(halves: vec4<u32>) -> vec2<u32> {
    return halves.xz | (halves.yw << vec2(16u));
}
