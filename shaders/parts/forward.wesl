// The forward pass: reduce the input to moments, then y = activation(z).
//
// Moments come from the corrected two-pass method, which needs only plain sums:
//
//   1. The pivot is a rough mean, summed as distances from the set's first element.
//   2. With d = x - pivot, the mean is pivot + mean(d), and the variance is mean(d²) - mean(d)².
//
// The first pass takes only a sample. The mean of a quarter of the data is within √3 deviations of
// the true one whatever the data, so the subtraction cancels no more than about two bits.

import package::operands::{addend, broadcast_addend, input, output, statistics, sum};
import super::activation::activate;
import super::float::{difference, is_normal, kept_apart, magnitude_bits, nan, INFINITY_BITS};
import super::formula::{before_activation, broadcast_addend_at, coefficients_at, refreshed, statistics_of, stored_statistics, summed, VectorCoefficients};
import super::job::Site;
import super::moments::Moments;
import super::team::{across_set, set_total, set_totals, Member};
import super::variant::{Bits, Mask, Vector, LANE_NUMBERS, QUADS, SLOTS, STORED_SLOTS, TEAM};
import super::walk::{fetch, vectors_in, Batch, Slot, Walk};
@publish import super::moments::{combine, from_records, to_records};

// One lane in this many of the first batch gives the pivot.
override SAMPLE_PERIOD: u32;

alias Summary = Moments;

// What stays the same throughout a reduction.
struct Basis {
    pivot: vec4f,
    broadcast_addend: Vector,
}

fn distance_from(basis: Basis, slot: Slot, quad: u32) -> vec4f {
    @if(broadcast_addend_varies) var x = summed(slot, quad, broadcast_addend_at(slot.site, quad));
    @else var x = summed(slot, quad, basis.broadcast_addend[quad]);
    @if(centred) { x = difference(x, basis.pivot); }
    return select(vec4(0.0), x, slot.valid[quad]);
}

// An element of each lane's set that the whole team knows.
fn first_elements(batch: Batch, walk: Walk) -> vec4f {
    @if(!masks) if TEAM == 1u {
        let own = summed(batch[0], 0u, broadcast_addend_at(batch[0].site, 0u));
        @if(columns) return own;
        @else return own.xxxx;
    }
    @if(columns) {
        let first = fetch(walk.origin, true);
        let values = summed(first, 0u, broadcast_addend_at(walk.origin, 0u));
        // A transparent pixel may hold anything.
        @if(input_alpha) return select(vec4(0.0), values, first.valid[0]);
        @else return values;
    }
    @else {
        var first = vec4(input::element_in(walk.origin, walk.origin_lane));
        @if(addend) { first = kept_apart(first + addend::element_in(walk.origin, walk.origin_lane)); }
        @if(broadcast_addend) { first = kept_apart(first + broadcast_addend::load(walk.origin + Site(0u, 0u, 0u, walk.origin_lane), 0u).x); }
        return first;
    }
}

fn basis_for(batch: Batch, walk: Walk, me: Member) -> Basis {
    var basis: Basis;
    for (var quad = 0u; quad < QUADS; quad++) {
        basis.broadcast_addend[quad] = broadcast_addend_at(walk.origin, quad);
    }
    @if(centred) {
        basis.pivot = first_elements(batch, walk);
        var distances: vec4f;
        var count: vec4u;
        for (var slot = 0u; slot < SLOTS; slot++) {
            // The sample has a lane of every slot, or compilers would put off the other loads.
            const sampled = (LANE_NUMBERS + slot) % SAMPLE_PERIOD == vec4(0u);
            for (var quad = 0u; quad < QUADS; quad++) {
                distances += select(vec4(0.0), distance_from(basis, batch[slot], quad), sampled);
                @if(masks) { count += vec4u(batch[slot].valid[quad] & sampled); }
                @else { count += select(vec4(0u), vec4(vectors_in(slot, walk)), sampled); }
            }
        }
        @if(masks) let totals = set_totals(distances, vec4f(count), me);
        @else let totals = array(set_total(distances, me), vec4f(across_set(count)));
        basis.pivot += totals[0] / max(totals[1], vec4(1.0));
    }
    return basis;
}

// What a quad adds to the two sums.
fn terms(basis: Basis, slot: Slot, quad: u32) -> array<vec4f, 2> {
    let d = distance_from(basis, slot, quad);
    return array(d, d * d);
}

fn summary_of(basis: Basis, count: vec4u, totals: array<vec4f, 2>) -> Summary {
    @if(!centred) return Moments(count, vec4(0.0), vec4(0.0), totals[1]);
    @else {
        let offset = totals[0] / vec4f(max(count, vec4(1u)));
        var pivot = basis.pivot;
        // A set that is all masked has no first element.
        @if(masks) { pivot = select(pivot, vec4(0.0), count == vec4(0u)); }
        var m2 = totals[1] - totals[0] * offset;
        // Without a first element to start from, a constant set's pivot may be a little off.
        @if(input_alpha) { m2 = select(m2, vec4(0.0), m2 < vec4(0.0)); }
        return Moments(count, pivot, offset, m2);
    }
}

fn store_record(index: u32, record: Bits) {
    @if(statistics) statistics::write_at(index, 1u, record);
}

// With `folds`, the usual path saves an instruction by folding the scale and the bias into the
// statistics. If `rstd * scale` leaves f32's range it becomes NaN, which sends it off that path.
fn for_usual_path(given: VectorCoefficients) -> VectorCoefficients {
    var all = given;
    @if(folds) for (var quad = 0u; quad < QUADS; quad++) {
        let own = given[quad];
        let gain = own.statistics.rstd * own.scale;
        @if(output_f16) let fits = magnitude_bits(gain) < vec4(INFINITY_BITS);
        @else let fits = is_normal(gain) | (own.scale == vec4(0.0));
        all[quad].statistics.rstd = select(nan(), gain, fits);
        all[quad].statistics.shift = fma(own.statistics.shift, own.scale, own.bias);
        all[quad].scale = vec4(1.0);
        all[quad].bias = vec4(0.0);
    }
    return all;
}

fn stored_coefficients(site: Site) -> VectorCoefficients {
    var all: VectorCoefficients;
    for (var quad = 0u; quad < QUADS; quad++) {
        all[quad] = coefficients_at(site, quad, stored_statistics(site, quad));
    }
    return all;
}

// The coefficients of a set that was just reduced.
fn own_coefficients(basis: Basis, summary: Summary, site: Site) -> VectorCoefficients {
    var all: VectorCoefficients;
    for (var quad = 0u; quad < QUADS; quad++) {
        all[quad] = coefficients_at(site, quad, statistics_of(summary));
    }
    return all;
}

struct Results {
    output: Vector,
    sum: Vector,
}

fn results(slot: Slot, steady: VectorCoefficients) -> Results {
    var all: Results;
    for (var quad = 0u; quad < QUADS; quad++) {
        let coefficients = refreshed(steady[quad], slot.site, quad);
        all.output[quad] = activate(before_activation(slot, quad, coefficients));
        all.sum[quad] = summed(slot, quad, coefficients.broadcast_addend);
        @if(output_alpha) { all.output[quad].a = input::alpha(slot.input); }
        @if(lengths) {
            all.output[quad] = select(vec4(0.0), all.output[quad], slot.valid[quad]);
            all.sum[quad] = select(vec4(0.0), all.sum[quad], slot.valid[quad]);
        }
    }
    return all;
}

// Stores nothing, and says so, if some result needs the care of `store`.
fn store_usual(slots: array<Slot, STORED_SLOTS>, steady: VectorCoefficients) -> bool {
    var of_output: array<Bits, STORED_SLOTS>;
    var of_sum: array<Bits, STORED_SLOTS>;
    var extents = vec2(0u);
    for (var slot = 0u; slot < STORED_SLOTS; slot++) {
        let own = results(slots[slot], steady);
        of_output[slot] = output::narrow_usual(own.output);
        extents.x = select(extents.x, output::extent(extents.x, own.output), slots[slot].exists);
        @if(sum) {
            of_sum[slot] = sum::narrow_usual(own.sum);
            extents.y = sum::extent(extents.y, own.sum);
        }
    }
    var is_usual = output::is_usual(extents.x);
    @if(sum) { is_usual &= sum::is_usual(extents.y); }
    if is_usual {
        var sites: array<Site, STORED_SLOTS>;
        for (var slot = 0u; slot < STORED_SLOTS; slot++) {
            sites[slot] = slots[slot].site;
            if slots[slot].exists {
                @if(!output_interleaved && !output_planar) output::put(slots[slot].site, of_output[slot]);
                @if(sum) sum::put(slots[slot].site, of_sum[slot]);
            }
        }
        @if(output_interleaved || output_planar) output::put_bundles(sites, of_output);
    }
    return is_usual;
}

fn store(slot: Slot, steady: VectorCoefficients) {
    let own = results(slot, steady);
    output::store(slot.site, own.output);
    @if(sum) sum::store(slot.site, own.sum);
}

fn store_lanes(slot: Slot, lanes: Mask, steady: VectorCoefficients) {
    let own = results(slot, steady);
    output::store_lanes(slot.site, own.output, lanes);
    @if(sum) sum::store_lanes(slot.site, own.sum, lanes);
}
