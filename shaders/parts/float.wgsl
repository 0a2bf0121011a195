// Floating-point care. Shader compilers may assume that no value is NaN and may regroup sums, so
// all of this goes through the bits.

const INFINITY_BITS = 0x7f800000u;

fn magnitude_bits(x: vec4<f32>) -> vec4<u32> {
    return bitcast<vec4<u32>>(x) & vec4(0x7fffffffu);
}

fn is_nan(x: vec4<f32>) -> vec4<bool> {
    return magnitude_bits(x) > vec4(INFINITY_BITS);
}

// Browsers reject a NaN constant.
fn nan() -> f32 {
    return bitcast<f32>(0x7fc00000u | job.zero);
}

// Returns `x`, but stops the compiler from regrouping it with the arithmetic around it.
fn pinned(x: vec4<f32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(x) | vec4(job.zero));
}

fn total(x: vec4<f32>) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}
