// Stage 1 of the split strategy: reduces chunks of the tensor to partial moments, which
// `merge.wesl` then joins. Many teams share a set, so a few large planes fill the GPU.
//
// A team loads its chunk in up to four batches. The first gives a pivot near the mean, and then all
// are summed around it, each invocation by itself. The team adds up its members' sums once, at the
// end. `parts/forward.wesl` has the arithmetic. In the backward pass the same steps sum gradients.
//
// An image has `pixels`. Its batches are summed one by one, and merged as partials are.
//
// With `sums_parameters`, a team's chunk is not part of a set, but of all that adds to one element of a
// parameter's gradient. With `sums_grad_input` as well, that parameter is the broadcast addend.
//
// `parts/variant.wesl` has the flags and constants, and `docs/architecture.md` defines the words.

import package::cells;
@if(backward) import package::parts::backward as direction;
@else import package::parts::forward as direction;
import package::parts::columns::walk_down_chunk;
import package::parts::integer::divide;
import package::parts::job::Job;
import package::parts::reduction::{add_batch, add_slot, store_channel_sums, store_summary, team_totals, Sums};
import package::parts::rows::{fetch_own_edge, walk_along};
import package::parts::team::{member_of, Invocation, Member};
import package::parts::variant::WORKGROUP;
import package::parts::walk::{after_batch, fetch_batch, Walk};

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read> input_buffer: array<cells::input::Cell>;
@group(0) @binding(25) var<storage, read> addend_buffer: array<cells::addend::Cell>;
@group(0) @binding(29) var<storage, read> broadcast_addend_buffer: array<cells::broadcast_addend::Cell>;
@group(0) @binding(11) var<storage, read> lengths_buffer: array<cells::lengths::Cell>;
@group(0) @binding(12) var<storage, read_write> statistics_buffer: array<cells::statistics::Cell>;
// An image may be a texture instead.
@group(0) @binding(1) var input_image: texture_2d<f32>;
// The backward pass reads the statistics, and has these as well.
@group(0) @binding(2) var<storage, read> residual_buffer: array<cells::residual::Cell>;
@group(0) @binding(3) var<storage, read> grad_output_buffer: array<cells::grad_output::Cell>;
@group(0) @binding(27) var<storage, read> grad_sum_buffer: array<cells::grad_sum::Cell>;
@group(0) @binding(7) var<storage, read> scale_buffer: array<cells::scale::Cell>;
@group(0) @binding(8) var<storage, read> bias_buffer: array<cells::bias::Cell>;
@group(0) @binding(9) var<storage, read> mean_buffer: array<cells::mean::Cell>;
@group(0) @binding(10) var<storage, read> variance_buffer: array<cells::variance::Cell>;
@group(0) @binding(13) var<storage, read_write> sums_buffer: array<cells::sums::Cell>;
@group(0) @binding(14) var<storage, read_write> grad_scale_buffer: array<cells::grad_scale::Cell>;
@group(0) @binding(15) var<storage, read_write> grad_bias_buffer: array<cells::grad_bias::Cell>;

@compute @workgroup_size(WORKGROUP)
fn compute_mean_var(invocation: Invocation, @builtin(workgroup_id) workgroup: vec3u) {
    let me = member_of(invocation, workgroup);
    @if(columns) var walk = walk_down_chunk(me.team, me.rank);
    @if(!columns) let run = divide(me.team, job.chunks).quotient;
    @if(!columns) let chunk = me.team - run * job.chunks;
    @if(!columns) var walk = walk_along(run, chunk, job.rounds, me.rank);

    @if(pixels) {
        let moments = moments_by_batch(walk, me);
        if me.exists && me.rank == 0u { store_summary(me.team, moments); }
    }
    @else {
        @if(ragged) let edge = fetch_own_edge(run, chunk, me.rank);
        let batch = fetch_batch(walk);
        // Forward, this is the pivot. Backward, it is the statistics and the parameters.
        let basis = direction::basis_for(batch, walk, me);
        var sums = add_batch(Sums(), basis, batch);
        @if(ragged) { sums = add_slot(sums, basis, edge.slot); }
        for (var turn = 1u; turn < job.rounds; turn++) {
            walk = after_batch(walk);
            sums = add_batch(sums, basis, fetch_batch(walk));
        }

        let totals = team_totals(sums, basis, walk, me);
        if me.exists && me.rank == 0u {
            store_summary(me.team, totals.summary);
            store_channel_sums(me.team, totals);
        }
    }
}

// Each batch of an image has a pivot of its own, because the first may be all transparent.
@if(pixels) fn moments_by_batch(start: Walk, me: Member) -> direction::Summary {
    var moments: direction::Summary;
    var walk = start;
    for (var turn = 0u; turn < job.rounds; turn++) {
        let batch = fetch_batch(walk);
        let basis = direction::basis_for(batch, walk, me);
        moments = direction::combine(moments, team_totals(add_batch(Sums(), basis, batch), basis, walk, me).summary);
        walk = after_batch(walk);
    }
    return moments;
}
