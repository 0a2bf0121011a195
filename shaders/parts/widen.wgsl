// Widens four packed 16-bit floats.

fn widen_f16(words: vec2<u32>) -> vec4<f32> {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn widen_bf16(words: vec2<u32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(words << vec2(16u), words & vec2(0xffff0000u)).xzyw);
}
