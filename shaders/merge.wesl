// Stage 2 of the split strategy: joins partials, in a fixed order, across chunks, across a group's
// channels and across the batch. A team makes each result from up to `job.length` partials.
//
// Partials are moments, the gradient sums of sets, or the sums for the gradients
// of the scale and the bias. With `accumulates`, the result is merged into what an earlier piece of
// the tensor left.
//
// `parts/variant.wesl` has the flags and constants, and `docs/architecture.md` defines the words.

import package::cells;
import package::operands::{grad_bias, grad_scale, partial_bias, partial_scale, partials, statistics};
import package::parts::job::{Job, Site};
import package::parts::team::{member_of, Invocation};
import package::parts::team_merge::{merge_records, team_merge};
import package::parts::variant::{Bits, SLOTS, TEAM, WORKGROUP};

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(16) var<storage, read> partials_buffer: array<cells::partials::Cell>;
@group(0) @binding(12) var<storage, read_write> statistics_buffer: array<cells::statistics::Cell>;
@group(0) @binding(17) var<storage, read> partial_scale_buffer: array<cells::partial_scale::Cell>;
@group(0) @binding(18) var<storage, read> partial_bias_buffer: array<cells::partial_bias::Cell>;
@group(0) @binding(14) var<storage, read_write> grad_scale_buffer: array<cells::grad_scale::Cell>;
@group(0) @binding(15) var<storage, read_write> grad_bias_buffer: array<cells::grad_bias::Cell>;

// The two sums for the parameters are in arrays of their own, and travel as one record.
fn load_partial(site: Site) -> Bits {
    var record: Bits;
    @if(partials) { record = partials::fetch(site); }
    @if(partial_bias) { record.y = partial_bias::fetch(site).x; }
    @if(partial_scale) { record.z = partial_scale::fetch(site).x; }
    return record;
}

fn load_result(site: Site) -> Bits {
    var record: Bits;
    @if(statistics) { record = statistics::fetch(site); }
    @if(grad_bias) { record.y = grad_bias::fetch(site).x; }
    @if(grad_scale) { record.z = grad_scale::fetch(site).x; }
    return record;
}

fn store_result(site: Site, record: Bits) {
    @if(statistics) statistics::put(site, record);
    @if(grad_bias) grad_bias::put(site, record.yyyy);
    @if(grad_scale) grad_scale::put(site, record.zzzz);
}

@compute @workgroup_size(WORKGROUP)
fn merge(invocation: Invocation, @builtin(workgroup_id) workgroup: vec3u) {
    let me = member_of(invocation, workgroup);
    // Too many partials for one team are cut into chunks, which another dispatch joins.
    let chunk = me.team / job.rows;
    let result = me.team - chunk * job.rows;

    var record: Bits;
    for (var turn = 0u; turn < job.rounds; turn++) {
        let first = (chunk * job.rounds + turn) * SLOTS * TEAM + me.rank;
        var batch: array<Bits, SLOTS>;
        for (var slot = 0u; slot < SLOTS; slot++) {
            batch[slot] = load_partial(Site(0u, chunk, result, min(first + slot * TEAM, job.length - 1u)));
        }
        for (var slot = 0u; slot < SLOTS; slot++) {
            record = merge_records(record, select(Bits(), batch[slot], first + slot * TEAM < job.length));
        }
    }
    record = team_merge(record, me);

    if me.exists && me.rank == 0u {
        let site = Site(0u, chunk, result, 0u);
        @if(accumulates) { record = merge_records(load_result(site), record); }
        store_result(site, record);
    }
}
