// The steps of a reduction, in either pass: two plain sums in registers, totalled over the team.

@if(backward) import super::backward as direction;
@else import super::forward as direction;
import super::moments::at_least_normal;
import super::team::{set_total, set_totals, Member};
import super::variant::{QUADS, QUAD_LANES, SLOTS};
import super::walk::{elements_in, Batch, Slot, Walk};

// One invocation's sums, for each lane.
struct Sums {
    first: vec4f,
    second: vec4f,
    // Only a mask makes it necessary to count.
    count: vec4f,
    // With `tiny_eps`, the first sum without signs, which tells a constant set.
    spread: vec4f,
}

fn add_slot(before: Sums, basis: direction::Basis, slot: Slot) -> Sums {
    var sums = before;
    for (var quad = 0u; quad < QUADS; quad++) {
        let terms = direction::terms(basis, slot, quad);
        sums.first += terms[0];
        sums.second += terms[1];
        @if(tiny_eps) { sums.spread += abs(terms[0]); }
        @if(masks) { sums.count += vec4f(slot.valid[quad]); }
    }
    return sums;
}

// A batch is summed apart, because rounding errors grow with the length of a serial sum.
fn add_batch(before: Sums, basis: direction::Basis, batch: Batch) -> Sums {
    var sums: Sums;
    for (var slot = 0u; slot < SLOTS; slot++) {
        sums = add_slot(sums, basis, batch[slot]);
    }
    return Sums(before.first + sums.first, before.second + sums.second, before.count + sums.count, before.spread + sums.spread);
}

struct Totals {
    sums: array<vec4f, 2>,
    summary: direction::Summary,
}

fn team_totals(own: Sums, basis: direction::Basis, walk: Walk, me: Member) -> Totals {
    @if(masks) let count = vec4u(set_total(own.count, me));
    @else let count = vec4(elements_in(walk.vectors) + walk.edge_elements);
    @if(centred || grad_bias) let sums = set_totals(own.first, own.second, me);
    @else let sums = array(vec4(0.0), set_total(own.second, me));
    var summary = direction::summary_of(basis, count, sums);
    @if(tiny_eps && !backward) { summary.m2 = at_least_normal(summary.m2, set_total(own.spread, me) > vec4(0.0)); }
    return Totals(sums, summary);
}

// Writes a record for each set of the team with this number.
fn store_summary(team: u32, summary: direction::Summary) {
    let records = direction::to_records(summary);
    @if(!columns) direction::store_record(team, records[0]);
    @else for (var lane = 0u; lane < QUAD_LANES; lane++) {
        direction::store_record(team * QUAD_LANES + lane, records[lane]);
    }
}

// Writes what a team that stayed in its channels adds to the gradients of the parameters.
fn store_channel_sums(team: u32, totals: Totals) {
    @if(backward && columns) direction::store_parameter_sums(team * QUAD_LANES, QUAD_LANES, totals.sums);
    @elif(backward && !column_sums) direction::store_parameter_sums(team, 1u, totals.sums);
}
