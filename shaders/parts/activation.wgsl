// Activations and their derivatives. The numbers are those of `activation_code` on the host.

const IDENTITY = 0u;
const RELU = 1u;
const LEAKY_RELU = 2u;
const CLAMP = 3u;
const SILU = 4u;
const GELU = 5u;
const GELU_TANH = 6u;

// Past this the smooth activations have flattened out, and powers of z could overflow.
const FLAT = 100.0;

fn sigmoid(z: vec4<f32>) -> vec4<f32> {
    let small = exp(-abs(z));
    return select(small, vec4(1.0), z >= vec4(0.0)) / (1.0 + small);
}

// The normal distribution function, by Abramowitz and Stegun 26.2.17: off by at most 7.5e-8.
fn normal_cdf(z: vec4<f32>) -> vec4<f32> {
    let t = 1.0 / (1.0 + 0.2316419 * abs(z));
    let series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))));
    let tail = normal_density(z) * series;
    return select(tail, 1.0 - tail, z >= vec4(0.0));
}

fn normal_density(z: vec4<f32>) -> vec4<f32> {
    return 0.39894228 * exp(-0.5 * z * z);
}

// The tanh form of GELU is z * sigmoid(z * (LINEAR + CUBIC * z * z)).
const LINEAR = 1.5957691;
const CUBIC = 0.071354816;

fn activate(z: vec4<f32>) -> vec4<f32> {
    let bounded = clamp(z, vec4(-FLAT), vec4(FLAT));
    var y: vec4<f32>;
    switch ACTIVATION {
        case RELU: { y = max(z, vec4(0.0)); }
        case LEAKY_RELU: { y = select(z * job.activation_low, z, z > vec4(0.0)); }
        case CLAMP: { y = clamp(z, vec4(job.activation_low), vec4(job.activation_high)); }
        case SILU: { y = z * sigmoid(bounded); }
        case GELU: { y = z * normal_cdf(bounded); }
        case GELU_TANH: { y = z * sigmoid(bounded * (LINEAR + CUBIC * bounded * bounded)); }
        default: { return z; }
    }
    // `max` and `clamp` may drop a NaN.
    return select(y, z, is_nan(z));
}

fn activation_slope(z: vec4<f32>) -> vec4<f32> {
    let bounded = clamp(z, vec4(-FLAT), vec4(FLAT));
    let is_number = !is_nan(z);
    var slope: vec4<f32>;
    switch ACTIVATION {
        case RELU: { return vec4<f32>(is_number & (z > vec4(0.0))); }
        case LEAKY_RELU: { return select(vec4(job.activation_low), vec4(1.0), is_number & (z > vec4(0.0))); }
        case CLAMP: { return vec4<f32>(is_number & (z > vec4(job.activation_low)) & (z < vec4(job.activation_high))); }
        case SILU: {
            let s = sigmoid(bounded);
            slope = s * (1.0 + bounded * (1.0 - s));
        }
        case GELU: { slope = normal_cdf(bounded) + bounded * normal_density(bounded); }
        case GELU_TANH: {
            let square = bounded * bounded;
            let s = sigmoid(bounded * (LINEAR + CUBIC * square));
            slope = s * (1.0 + bounded * (1.0 - s) * (LINEAR + 3.0 * CUBIC * square));
        }
        default: { return vec4(1.0); }
    }
    return select(z, slope, is_number);
}
