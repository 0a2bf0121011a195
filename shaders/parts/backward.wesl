// The backward pass. With u the normalized input, dz the gradient before the activation and
// g = dz * scale:
//
//   grad_input = rstd * (g - mean(g) - u * mean(g * u)) + grad_sum     grad_residual = dz
//   grad_scale = sum(dz * u)                                           grad_bias = sum(dz)
//
// An addend has the input's gradient. In L2 normalization, `mean(g * u)` is a sum.
//
// Where the scale is the same throughout a reduction, the sums of dz and dz * u serve both lines.
// The functions are those of `forward.wesl`, so every kernel runs either pass.

import package::operands::{grad_addend, grad_bias, grad_input, grad_output, grad_residual, grad_scale, grad_sum, sums};
import super::activation::slope;
import super::float::nan;
import super::formula::{before_activation, coefficients_at, normalized, refreshed, stored_statistics, Coefficients, VectorCoefficients};
import super::gradient_sums::GradientSums;
import super::job::Site;
import super::team::Member;
import super::variant::{Bits, Mask, Vector, QUADS, STORED_SLOTS};
import super::walk::{Batch, Slot, Walk};
@publish import super::gradient_sums::{combine, from_records, to_records};

alias Summary = GradientSums;

// What stays the same throughout a reduction.
alias Basis = VectorCoefficients;

fn basis_at(site: Site) -> Basis {
    var basis: Basis;
    for (var quad = 0u; quad < QUADS; quad++) {
        basis[quad] = coefficients_at(site, quad, stored_statistics(site, quad));
    }
    return basis;
}

fn basis_for(batch: Batch, walk: Walk, me: Member) -> Basis {
    @if(sums_grad_input) return stored_coefficients(walk.origin);
    @else return basis_at(walk.origin);
}

struct Factors {
    dz: vec4f,
    u: vec4f,
}

fn factors(slot: Slot, quad: u32, coefficients: Coefficients) -> Factors {
    let dz = grad_output::widen(slot.grad_output, quad) * slope(before_activation(slot, quad, coefficients));
    let u = normalized(slot, quad, coefficients);
    return Factors(select(vec4(0.0), dz, slot.valid[quad]), select(vec4(0.0), u, slot.valid[quad]));
}

// What a quad adds to the gradients of the bias and the scale.
fn parameter_terms(basis: Basis, slot: Slot, quad: u32) -> array<vec4f, 2> {
    let own = factors(slot, quad, refreshed(basis[quad], slot.site, quad));
    return array(own.dz, own.dz * own.u);
}

// What a quad adds to the two sums.
fn terms(basis: Basis, slot: Slot, quad: u32) -> array<vec4f, 2> {
    @if(sums_grad_input) return array(select(vec4(0.0), results(slot, basis).grad_input[quad], slot.valid[quad]), vec4(0.0));
    @elif(sums_parameters || !scale_varies) return parameter_terms(basis, slot, quad);
    @else {
        let coefficients = refreshed(basis[quad], slot.site, quad);
        let own = factors(slot, quad, coefficients);
        let weight = own.dz * coefficients.scale;
        return array(weight, weight * own.u);
    }
}

fn summary_of(basis: Basis, count: vec4u, totals: array<vec4f, 2>) -> Summary {
    @if(scale_varies) let scale = vec4(1.0);
    @else let scale = basis[0].scale;
    @if(centred) return GradientSums(count, totals[0] * scale, totals[1] * scale);
    @else return GradientSums(count, vec4(0.0), totals[1] * scale);
}

fn store_record(index: u32, record: Bits) {
    @if(sums && !sums_parameters) sums::write_at(index, 1u, record);
}

// Writes the first `lanes` lanes.
fn store_parameter_sums(index: u32, lanes: u32, totals: array<vec4f, 2>) {
    @if(grad_bias) grad_bias::write_at(index, lanes, bitcast<Bits>(totals[0]));
    @if(grad_scale) grad_scale::write_at(index, lanes, bitcast<Bits>(totals[1]));
}

// Sums over other elements than the statistics have would give a plausible, wrong gradient.
fn with_sums(given: Coefficients, summary: Summary) -> Coefficients {
    var coefficients = given;
    @if(l2) let weight = vec4f(!given.statistics.is_clamped);
    @else let weight = 1.0 / vec4f(summary.count);
    let share = select(nan(), weight, summary.count == given.statistics.count);
    @if(centred) { coefficients.mean_gradient = summary.gradient * share; }
    coefficients.mean_projection = summary.projection * share;
    return coefficients;
}

fn for_usual_path(given: VectorCoefficients) -> VectorCoefficients {
    return given;
}

fn stored_coefficients(site: Site) -> VectorCoefficients {
    var all = basis_at(site);
    @if(sums) for (var quad = 0u; quad < QUADS; quad++) {
        all[quad] = with_sums(all[quad], from_records(sums::load_records(site, quad)));
    }
    return all;
}

// The coefficients of a set that was just reduced.
fn own_coefficients(basis: Basis, summary: Summary, site: Site) -> VectorCoefficients {
    var all = basis;
    for (var quad = 0u; quad < QUADS; quad++) {
        all[quad] = with_sums(all[quad], summary);
    }
    return all;
}

struct Results {
    grad_input: Vector,
    grad_residual: Vector,
}

fn results(slot: Slot, steady: VectorCoefficients) -> Results {
    var all: Results;
    for (var quad = 0u; quad < QUADS; quad++) {
        var coefficients = refreshed(steady[quad], slot.site, quad);
        @if(sums_varies) { coefficients = with_sums(coefficients, from_records(sums::load_records(slot.site, quad))); }
        let own = factors(slot, quad, coefficients);
        var g = own.dz * coefficients.scale;
        @if(!frozen) { g -= fma(own.u, coefficients.mean_projection, coefficients.mean_gradient); }
        all.grad_input[quad] = g * coefficients.statistics.rstd;
        @if(grad_sum) { all.grad_input[quad] += grad_sum::widen(slot.grad_sum, quad); }
        @if(lengths) { all.grad_input[quad] = select(vec4(0.0), all.grad_input[quad], slot.valid[quad]); }
        all.grad_residual[quad] = own.dz;
    }
    return all;
}

// Stores nothing, and says so, if some result needs the care of `store`.
fn store_usual(slots: array<Slot, STORED_SLOTS>, steady: VectorCoefficients) -> bool {
    var of_input: array<Bits, STORED_SLOTS>;
    var of_residual: array<Bits, STORED_SLOTS>;
    var of_addend: array<Bits, STORED_SLOTS>;
    var extents = vec3(0u);
    for (var slot = 0u; slot < STORED_SLOTS; slot++) {
        let own = results(slots[slot], steady);
        @if(grad_input) {
            of_input[slot] = grad_input::narrow_usual(own.grad_input);
            extents.x = grad_input::extent(extents.x, own.grad_input);
        }
        @if(grad_residual) {
            of_residual[slot] = grad_residual::narrow_usual(own.grad_residual);
            extents.y = grad_residual::extent(extents.y, own.grad_residual);
        }
        @if(grad_addend) {
            of_addend[slot] = grad_addend::narrow_usual(own.grad_input);
            extents.z = grad_addend::extent(extents.z, own.grad_input);
        }
    }
    var is_usual = true;
    @if(grad_input) { is_usual &= grad_input::is_usual(extents.x); }
    @if(grad_residual) { is_usual &= grad_residual::is_usual(extents.y); }
    @if(grad_addend) { is_usual &= grad_addend::is_usual(extents.z); }
    if is_usual {
        for (var slot = 0u; slot < STORED_SLOTS; slot++) {
            if slots[slot].exists {
                @if(grad_input) grad_input::put(slots[slot].site, of_input[slot]);
                @if(grad_residual) grad_residual::put(slots[slot].site, of_residual[slot]);
                @if(grad_addend) grad_addend::put(slots[slot].site, of_addend[slot]);
            }
        }
    }
    return is_usual;
}

fn store(slot: Slot, steady: VectorCoefficients) {
    let own = results(slot, steady);
    @if(grad_input) grad_input::store(slot.site, own.grad_input);
    @if(grad_residual) grad_residual::store(slot.site, own.grad_residual);
    @if(grad_addend) grad_addend::store(slot.site, own.grad_input);
}

fn store_lanes(slot: Slot, lanes: Mask, steady: VectorCoefficients) {
    let own = results(slot, steady);
    @if(grad_input) grad_input::store_lanes(slot.site, own.grad_input, lanes);
    @if(grad_residual) grad_residual::store_lanes(slot.site, own.grad_residual, lanes);
    @if(grad_addend) grad_addend::store_lanes(slot.site, own.grad_input, lanes);
}
