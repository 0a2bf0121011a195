// f16 conversion, without the `SHADER_F16` feature.

const LARGEST_F16_BITS = 0x477fe000u;
const ROUNDS_TO_INFINITY_BITS = 0x477ff000u;

fn widen(words: vec2<u32>) -> vec4<f32> {
    return widen_f16(words);
}

// `pack2x16float` is undefined out of range and may spoil the other half of the word, so it only
// ever sees values that fit.
fn narrow(x: vec4<f32>) -> vec2<u32> {
    let magnitude = magnitude_bits(x);
    let fits = magnitude <= vec4(LARGEST_F16_BITS);
    let safe = select(vec4(0.0), x, fits);
    var words = vec2(pack2x16float(safe.xy), pack2x16float(safe.zw));
    if !all(fits) {
        let large = select(vec4(0x7bffu), vec4(0x7c00u), magnitude >= vec4(ROUNDS_TO_INFINITY_BITS));
        let signs = (bitcast<vec4<u32>>(x) >> vec4(16u)) & vec4(0x8000u);
        words |= join_halves(select(select(large, vec4(0x7e00u), is_nan(x)) | signs, vec4(0u), fits));
    }
    return words;
}
