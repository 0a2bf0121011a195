// The baseline: each invocation walks a whole channels-last plane, twice. It has no scale or bias.

const CHANNELS = 32u;

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

// Four pixels per turn keep the loops under lavapipe's cap on iterations.
fn four(at: u32) -> vec4<f32> {
    return vec4(input[at], input[at + CHANNELS], input[at + 2u * CHANNELS], input[at + 3u * CHANNELS]);
}

@compute @workgroup_size(CHANNELS)
fn main(@builtin(local_invocation_index) channel: u32) {
    let len = arrayLength(&input);
    var sum = vec4(0.0);
    var squares = vec4(0.0);
    for (var at = channel; at < len; at += 4u * CHANNELS) {
        let x = four(at);
        sum += x;
        squares += x * x;
    }
    let share = vec4(f32(CHANNELS) / f32(len));
    let mean = dot(sum, share);
    let rstd = inverseSqrt(dot(squares, share) - mean * mean + 1e-5);
    for (var at = channel; at < len; at += 4u * CHANNELS) {
        let y = (four(at) - mean) * rstd;
        output[at] = y.x;
        output[at + CHANNELS] = y.y;
        output[at + 2u * CHANNELS] = y.z;
        output[at + 3u * CHANNELS] = y.w;
    }
}
