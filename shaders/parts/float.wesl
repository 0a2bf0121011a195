// Floating-point care. Shader compilers may assume that no value is NaN, and may regroup sums.

import package::kernel::job;

const SMALLEST_NORMAL_BITS = 0x00800000u;
const INFINITY_BITS = 0x7f800000u;

fn magnitude_bits(x: vec4f) -> vec4u {
    return bitcast<vec4u>(x) & vec4(0x7fffffffu);
}

// Compilers fold `x != x` to false.
fn is_nan(x: vec4f) -> vec4<bool> {
    return magnitude_bits(x) > vec4(INFINITY_BITS);
}

fn is_normal(x: vec4f) -> vec4<bool> {
    return magnitude_bits(x) - SMALLEST_NORMAL_BITS < vec4(INFINITY_BITS - SMALLEST_NORMAL_BITS);
}

// Browsers reject a NaN constant.
fn nan() -> vec4f {
    return vec4(bitcast<f32>(0x7fc00000u | job.zero));
}

// Returns `sum`, so that the compiler cannot regroup its terms with those that are added later.
fn kept_apart(sum: vec4f) -> vec4f {
    @if(regroups_sums) { return bitcast<vec4f>(bitcast<vec4u>(sum) | vec4(job.zero)); }
    @else { return sum; }
}

// `x - pivot`, in one instruction that fast math cannot distribute a later product over.
fn difference(x: vec4f, pivot: vec4f) -> vec4f {
    return kept_apart(fma(x, vec4(job.one), -pivot));
}

fn lane_total(x: vec4f) -> f32 {
    return (x.x + x.y) + (x.z + x.w);
}
