// bf16 conversion.

fn widen(words: vec2<u32>) -> vec4<f32> {
    return widen_bf16(words);
}

// Rounds to nearest even. Rounding could carry a NaN into infinity or zero, so NaN is kept apart.
fn narrow(x: vec4<f32>) -> vec2<u32> {
    let bits = bitcast<vec4<u32>>(x);
    let rounded = (bits + 0x7fffu + ((bits >> vec4(16u)) & vec4(1u))) >> vec4(16u);
    return join_halves(select(rounded, vec4(0x7fc0u), is_nan(x)));
}
