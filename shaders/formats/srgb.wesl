// The sRGB curve, from IEC 61966-2-1, on values from 0 to 1.

fn encode(linear: vec3f) -> vec3f {
    return select(1.055 * pow(linear, vec3(1.0 / 2.4)) - 0.055, 12.92 * linear, linear <= vec3(0.0031308));
}

fn decode(encoded: vec3f) -> vec3f {
    return select(pow((encoded + 0.055) / 1.055, vec3(2.4)), encoded / 12.92, encoded <= vec3(0.04045));
}

// Devices decode a texture only well enough to tell which byte it held.
fn refined(linear: vec3f) -> vec3f {
    return decode(round(encode(linear) * 255.0) / 255.0);
}
