// Activations and their derivatives. Each has a flag of its name, and all of them keep NaN.

import package::kernel::job;
import super::float::is_nan;

// Past this the smooth activations have flattened out, and powers of z could overflow.
const FLAT = 100.0;

fn bounded(z: vec4f) -> vec4f {
    return clamp(z, vec4(-FLAT), vec4(FLAT));
}

const LOG2_E = 1.44269504;

fn sigmoid(z: vec4f) -> vec4f {
    let power = z * -LOG2_E;
    return select(vec4(0.0), 1.0 / (1.0 + exp2(power)), power < vec4(125.0));
}

fn normal_density(z: vec4f) -> vec4f {
    return 0.39894228 * exp2(-0.5 * LOG2_E * z * z);
}

// The normal distribution function, by Abramowitz and Stegun 26.2.17: off by at most 7.5e-8.
fn normal_cdf(z: vec4f) -> vec4f {
    let t = 1.0 / (1.0 + 0.2316419 * abs(z));
    let series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))));
    let tail = normal_density(z) * series;
    return select(tail, 1.0 - tail, z >= vec4(0.0));
}

// The tanh form of GELU is z * sigmoid(z * (LINEAR + CUBIC * z * z)).
const LINEAR = 1.5957691;
const CUBIC = 0.071354816;

// As signed integers, the negative numbers come before every NaN.
fn is_negative(z: vec4f) -> vec4<bool> {
    return bitcast<vec4i>(z) <= vec4(-0x800000);
}

// `max` and `clamp` may drop a NaN, but a product keeps it.
fn activate(z: vec4f) -> vec4f {
    let b = bounded(z);
    @if(relu) return select(z, vec4(0.0), is_negative(z));
    @elif(leaky_relu) return z * select(vec4(1.0), vec4(job.activation_low), is_negative(z));
    @elif(clamp) return select(clamp(z, vec4(job.activation_low), vec4(job.activation_high)), z, is_nan(z));
    @elif(silu) return z * sigmoid(z);
    @elif(gelu) return z * normal_cdf(b);
    @elif(gelu_tanh) return z * sigmoid(b * (LINEAR + CUBIC * b * b));
    @else return z;
}

fn slope(z: vec4f) -> vec4f {
    let b = bounded(z);
    let is_number = !is_nan(z);
    @if(relu) return vec4f(is_number & (z > vec4(0.0)));
    @elif(leaky_relu) return select(vec4(job.activation_low), vec4(1.0), is_number & (z > vec4(0.0)));
    @elif(clamp) return vec4f(is_number & (z > vec4(job.activation_low)) & (z < vec4(job.activation_high)));
    @elif(silu) {
        let s = sigmoid(b);
        return select(z, s * (1.0 + b * (1.0 - s)), is_number);
    }
    @elif(gelu) return select(z, normal_cdf(b) + b * normal_density(b), is_number);
    @elif(gelu_tanh) {
        let s = sigmoid(b * (LINEAR + CUBIC * b * b));
        return select(z, s * (1.0 + b * (1.0 - s) * (LINEAR + 3.0 * CUBIC * b * b)), is_number);
    }
    @else return vec4(1.0);
}
