// The formula that both passes share, up to the activation:
//
//   normalized = (x - pivot) * rstd + shift
//   z = normalized * scale + bias + residual

import package::kernel::job;
import package::operands::{bias, input, mean, residual, scale, statistics, variance};
import super::float::{difference, nan, INFINITY_BITS};
import super::job::Site;
import super::moments::{from_records, Moments};
import super::variant::QUADS;
import super::walk::Slot;

struct Statistics {
    count: vec4u,
    pivot: vec4f,
    rstd: vec4f,
    shift: vec4f,
}

// Infinite, NaN and negative numbers all compare high. Neither an overflow nor an empty record may
// give a plausible result.
fn inverse_deviation(variance: vec4f, least_bits: vec4u) -> vec4f {
    let padded = variance + job.eps;
    return select(nan(), inverseSqrt(padded), bitcast<vec4u>(padded) - least_bits < INFINITY_BITS - least_bits);
}

// Squares below the smallest normal number are lost, so a computed variance is only trusted from 2^-106
// on, unless the set is constant.
const LEAST_VARIANCE_BITS = 0x0a800000u;

fn statistics_of(moments: Moments) -> Statistics {
    var least_bits = vec4(LEAST_VARIANCE_BITS);
    @if(tiny_eps) { least_bits = select(least_bits, vec4(1u), moments.m2 == vec4(0.0)); }
    let rstd = inverse_deviation(moments.m2 / vec4f(moments.count), least_bits);
    @if(centred) return Statistics(moments.count, moments.pivot, rstd, -moments.offset * rstd);
    @else return Statistics(moments.count, vec4(0.0), rstd, vec4(0.0));
}

fn stored_statistics(site: Site, quad: u32) -> Statistics {
    @if(frozen) return Statistics(vec4(1u), mean::load(site, quad), inverse_deviation(variance::load(site, quad), vec4(0u)), vec4(0.0));
    @else return statistics_of(from_records(statistics::load_records(site, quad)));
}

// All that a quad's results depend on besides the tensors.
struct Coefficients {
    statistics: Statistics,
    scale: vec4f,
    bias: vec4f,
    // The means over the set of the scaled gradient, and of that times the normalized input.
    @if(backward) mean_gradient: vec4f,
    @if(backward) mean_projection: vec4f,
}

alias VectorCoefficients = array<Coefficients, QUADS>;

fn coefficients_at(site: Site, quad: u32, statistics: Statistics) -> Coefficients {
    var coefficients: Coefficients;
    coefficients.statistics = statistics;
    coefficients.scale = scale::load(site, quad);
    coefficients.bias = bias::load(site, quad);
    return coefficients;
}

// Looks up again only what differs between an invocation's vectors.
fn refreshed(steady: Coefficients, site: Site, quad: u32) -> Coefficients {
    var coefficients = steady;
    @if(statistics_varies || mean_varies || variance_varies) { coefficients.statistics = stored_statistics(site, quad); }
    @if(scale_varies) { coefficients.scale = scale::load(site, quad); }
    @if(bias_varies) { coefficients.bias = bias::load(site, quad); }
    return coefficients;
}

// Subtracting before scaling keeps a constant plane exactly zero.
fn normalized(slot: Slot, quad: u32, statistics: Statistics) -> vec4f {
    var x = input::widen(slot.input, quad);
    @if(centred) { x = difference(x, statistics.pivot); }
    return fma(x, statistics.rstd, statistics.shift);
}

fn before_activation(slot: Slot, quad: u32, coefficients: Coefficients) -> vec4f {
    let z = fma(normalized(slot, quad, coefficients.statistics), coefficients.scale, coefficients.bias);
    @if(residual) return z + residual::widen(slot.residual, quad);
    @else return z;
}
