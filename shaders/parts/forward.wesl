// The forward pass: reduce the input to moments, then y = activation(z).
//
// Moments come from the corrected two-pass method, which needs only plain sums:
//
//   1. The pivot is a rough mean, summed as distances from the set's first element.
//   2. With d = x - pivot, the mean is pivot + mean(d), and the variance is mean(d²) - mean(d)².
//
// The first pass takes only a sample. The mean of a quarter of the data is within √3 deviations of
// the true one whatever the data, so the subtraction cancels no more than about two bits.

import package::operands::{input, output, statistics};
import super::activation::activate;
import super::float::{difference, is_normal, magnitude_bits, nan, INFINITY_BITS};
import super::formula::{before_activation, coefficients_at, refreshed, statistics_of, stored_statistics, Coefficients, Statistics, VectorCoefficients};
import super::job::Site;
import super::moments::Moments;
import super::team::{across_set, set_total, set_totals, Member};
import super::variant::{Bits, Mask, Vector, LANES, LANE_NUMBERS, QUADS, SLOTS, STORED_SLOTS, TEAM};
import super::walk::{vectors_in, Batch, Slot, Walk};
@publish import super::moments::{combine, from_records, to_records};

// One lane in this many of the first batch gives the pivot.
override SAMPLE_PERIOD: u32;

alias Summary = Moments;

// What stays the same throughout a reduction.
struct Basis {
    pivot: vec4f,
}

fn distance_from(pivot: vec4f, slot: Slot, quad: u32) -> vec4f {
    var x = input::widen(slot.input, quad);
    @if(centred) { x = difference(x, pivot); }
    return select(vec4(0.0), x, slot.valid[quad]);
}

// An element of each lane's set that the whole team knows.
fn first_elements(batch: Batch, walk: Walk) -> vec4f {
    @if(!lengths) if TEAM == 1u {
        let own = input::widen(batch[0].input, 0u);
        @if(columns) return own;
        @else return own.xxxx;
    }
    @if(columns) return input::widen(input::fetch(walk.origin), 0u);
    @else return vec4(input::element(input::vector_index(walk.origin) * LANES + walk.origin_lane));
}

fn basis_for(batch: Batch, walk: Walk, me: Member) -> Basis {
    @if(!centred) return Basis(vec4(0.0));
    @else {
        let first = first_elements(batch, walk);
        var sum: vec4f;
        var count: vec4u;
        for (var slot = 0u; slot < SLOTS; slot++) {
            // The sample has a lane of every slot, or compilers would put off the other loads.
            const sampled = (LANE_NUMBERS + slot) % SAMPLE_PERIOD == vec4(0u);
            for (var quad = 0u; quad < QUADS; quad++) {
                sum += select(vec4(0.0), distance_from(first, batch[slot], quad), sampled);
                @if(lengths) { count += vec4u(batch[slot].valid[quad] & sampled); }
                @else { count += select(vec4(0u), vec4(vectors_in(slot, walk)), sampled); }
            }
        }
        @if(lengths) let totals = set_totals(sum, vec4f(count), me);
        @else let totals = array(set_total(sum, me), vec4f(across_set(count)));
        return Basis(first + totals[0] / max(totals[1], vec4(1.0)));
    }
}

// What a quad adds to the two sums.
fn terms(basis: Basis, slot: Slot, quad: u32) -> array<vec4f, 2> {
    let d = distance_from(basis.pivot, slot, quad);
    return array(d, d * d);
}

fn summary_of(basis: Basis, count: vec4u, totals: array<vec4f, 2>) -> Summary {
    @if(!centred) return Moments(count, vec4(0.0), vec4(0.0), totals[1]);
    @else {
        let offset = totals[0] / vec4f(max(count, vec4(1u)));
        var pivot = basis.pivot;
        // A set that is all padding has no first element.
        @if(lengths) { pivot = select(pivot, vec4(0.0), count == vec4(0u)); }
        return Moments(count, pivot, offset, totals[1] - totals[0] * offset);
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
        let shift = fma(own.statistics.shift, own.scale, own.bias);
        let statistics = Statistics(own.statistics.count, own.statistics.pivot, select(nan(), gain, fits), shift);
        all[quad] = Coefficients(statistics, vec4(1.0), vec4(0.0));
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

fn results(slot: Slot, steady: VectorCoefficients) -> Vector {
    var y: Vector;
    for (var quad = 0u; quad < QUADS; quad++) {
        y[quad] = activate(before_activation(slot, quad, refreshed(steady[quad], slot.site, quad)));
        @if(lengths) { y[quad] = select(vec4(0.0), y[quad], slot.valid[quad]); }
    }
    return y;
}

// Stores nothing, and says so, if some result needs the care of `store`.
fn store_usual(slots: array<Slot, STORED_SLOTS>, steady: VectorCoefficients) -> bool {
    var bits: array<Bits, STORED_SLOTS>;
    var extent = 0u;
    for (var slot = 0u; slot < STORED_SLOTS; slot++) {
        let y = results(slots[slot], steady);
        bits[slot] = output::narrow_usual(y);
        extent = select(extent, output::extent(extent, y), slots[slot].exists);
    }
    let is_usual = output::is_usual(extent);
    if is_usual {
        for (var slot = 0u; slot < STORED_SLOTS; slot++) {
            if slots[slot].exists { output::put(slots[slot].site, bits[slot]); }
        }
    }
    return is_usual;
}

fn store(slot: Slot, steady: VectorCoefficients) {
    output::store(slot.site, results(slot, steady));
}

fn store_lanes(slot: Slot, lanes: Mask, steady: VectorCoefficients) {
    output::store_lanes(slot.site, results(slot, steady), lanes);
}
