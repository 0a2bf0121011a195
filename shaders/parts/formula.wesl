// The formula that both passes share, up to the activation:
//
//   s = x + addend + broadcast_addend
//   normalized = (s - pivot) * rstd + shift
//   z = normalized * (scale + scale_offset) + bias + residual

import package::kernel::job;
import package::operands::{addend, bias, broadcast_addend, input, mean, residual, scale, statistics, variance};
import super::float::{difference, kept_apart, nan, INFINITY_BITS};
import super::job::Site;
import super::moments::{from_records, Moments};
import super::variant::QUADS;
import super::walk::Slot;

struct Statistics {
    count: vec4u,
    pivot: vec4f,
    rstd: vec4f,
    shift: vec4f,
    // The divisor is eps, and so does not depend on the input.
    @if(l2) is_clamped: vec4<bool>,
}

// Infinite, NaN and negative numbers all compare high. Neither an overflow nor an empty record may
// give a plausible result.
fn inverse_root(padded: vec4f, least_bits: vec4u) -> vec4f {
    return select(nan(), inverseSqrt(padded), bitcast<vec4u>(padded) - least_bits < INFINITY_BITS - least_bits);
}

// Squares below the smallest normal number are lost, so a computed variance is only trusted from 2^-106
// on, unless the set is constant.
const LEAST_VARIANCE_BITS = 0x0a800000u;

@if(l2) fn statistics_of(moments: Moments) -> Statistics {
    @if(tiny_eps) let is_short = moments.m2 == vec4(0.0);
    @else let is_short = bitcast<vec4u>(moments.m2) < vec4(bitcast<u32>(job.eps * job.eps));
    let is_clamped = is_short & (moments.count != vec4(0u));
    let rstd = select(inverse_root(moments.m2, vec4(LEAST_VARIANCE_BITS)), vec4(1.0 / job.eps), is_clamped);
    return Statistics(moments.count, vec4(0.0), rstd, vec4(0.0), is_clamped);
}

@if(!l2) fn statistics_of(moments: Moments) -> Statistics {
    var least_bits = vec4(LEAST_VARIANCE_BITS);
    @if(tiny_eps) { least_bits = select(least_bits, vec4(1u), moments.m2 == vec4(0.0)); }
    var rstd = inverse_root(moments.m2 / vec4f(moments.count) + job.eps, least_bits);
    // An image may be all transparent.
    @if(input_alpha) { rstd = select(rstd, vec4(0.0), moments.count == vec4(0u)); }
    @if(centred) return Statistics(moments.count, moments.pivot, rstd, -moments.offset * rstd);
    @else return Statistics(moments.count, vec4(0.0), rstd, vec4(0.0));
}

fn stored_statistics(site: Site, quad: u32) -> Statistics {
    @if(frozen) return Statistics(vec4(1u), mean::load(site, quad), inverse_root(variance::load(site, quad) + job.eps, vec4(0u)), vec4(0.0));
    @else return statistics_of(from_records(statistics::load_records(site, quad)));
}

// All that a quad's results depend on besides the tensors.
struct Coefficients {
    statistics: Statistics,
    scale: vec4f,
    bias: vec4f,
    broadcast_addend: vec4f,
    // The means over the set of the scaled gradient, and of that times the normalized input.
    @if(backward) mean_gradient: vec4f,
    @if(backward) mean_projection: vec4f,
}

alias VectorCoefficients = array<Coefficients, QUADS>;

// With `NAME_records`, a parameter is another tensor's moments.
fn scale_at(site: Site, quad: u32) -> vec4f {
    @if(scale_records) let style = from_records(scale::load_records(site, quad));
    @if(scale_records) let own = select(sqrt(style.m2 / vec4f(style.count) + job.eps), nan(), style.count == vec4(0u));
    @else let own = scale::load(site, quad);
    @if(offsets_scale) return kept_apart(own + job.scale_offset);
    @else return own;
}

fn bias_at(site: Site, quad: u32) -> vec4f {
    @if(bias_records) let style = from_records(bias::load_records(site, quad));
    @if(bias_records) return style.pivot + style.offset;
    @else return bias::load(site, quad);
}

fn broadcast_addend_at(site: Site, quad: u32) -> vec4f {
    @if(broadcast_addend) return broadcast_addend::load(site, quad);
    @else return vec4(0.0);
}

fn coefficients_at(site: Site, quad: u32, statistics: Statistics) -> Coefficients {
    var coefficients: Coefficients;
    coefficients.statistics = statistics;
    coefficients.scale = scale_at(site, quad);
    coefficients.bias = bias_at(site, quad);
    coefficients.broadcast_addend = broadcast_addend_at(site, quad);
    return coefficients;
}

// Looks up again only what differs between an invocation's vectors.
fn refreshed(steady: Coefficients, site: Site, quad: u32) -> Coefficients {
    var coefficients = steady;
    @if(statistics_varies || mean_varies || variance_varies) { coefficients.statistics = stored_statistics(site, quad); }
    @if(scale_varies) { coefficients.scale = scale_at(site, quad); }
    @if(bias_varies) { coefficients.bias = bias_at(site, quad); }
    @if(broadcast_addend_varies) { coefficients.broadcast_addend = broadcast_addend_at(site, quad); }
    return coefficients;
}

fn summed(slot: Slot, quad: u32, broadcast: vec4f) -> vec4f {
    var s = input::widen(slot.input, quad);
    @if(addend) { s = kept_apart(s + addend::widen(slot.addend, quad)); }
    @if(broadcast_addend) { s = kept_apart(s + broadcast); }
    return s;
}

// Subtracting before scaling keeps a constant plane exactly zero.
fn normalized(slot: Slot, quad: u32, coefficients: Coefficients) -> vec4f {
    let statistics = coefficients.statistics;
    var x = summed(slot, quad, coefficients.broadcast_addend);
    @if(centred) { x = difference(x, statistics.pivot); }
    return fma(x, statistics.rstd, statistics.shift);
}

fn before_activation(slot: Slot, quad: u32, coefficients: Coefficients) -> vec4f {
    let z = fma(normalized(slot, quad, coefficients), coefficients.scale, coefficients.bias);
    @if(residual) return z + residual::widen(slot.residual, quad);
    @else return z;
}
