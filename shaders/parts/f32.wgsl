// f32 storage: a unit is one quad.

const LANES = 4u;

fn unpack(unit: Unit, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(unit);
}

fn pack(low: vec4<f32>, high: vec4<f32>) -> Unit {
    return bitcast<Unit>(low);
}
