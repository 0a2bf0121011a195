// All three stages in one dispatch, for contiguous sets that fit in registers: one read, one write.
//
// A team loads a whole run, reduces it, and writes the results from the same registers. Short runs
// have small teams, several to a workgroup. With `several_runs`, a team takes `job.rounds` runs in
// turn, for one of two reasons:
//
// - `stores_edges`: ragged runs share vectors, and a vector must have one writer. So a team takes
//   runs until it ends on a vector's boundary. Otherwise `normalize.wesl` writes those vectors.
// - `column_sums`: in layer norm's backward pass, a team sums the gradients of the parameters over
//   its runs, and writes them once.
//
// `parts/variant.wesl` has the flags and constants, and `docs/architecture.md` defines the words.

import package::cells;
@if(backward) import package::parts::backward as direction;
@else import package::parts::forward as direction;
import package::parts::held::{for_results, store_held};
import package::parts::job::Job;
import package::parts::reduction::{add_batch, add_slot, store_channel_sums, store_summary, team_totals, Sums};
import package::parts::rows::{fetch_own_edge, walk_along};
import package::parts::team::{member_of, Invocation, Member};
import package::parts::variant::{LANES, QUADS, QUAD_LANES, SLOTS, TEAM, WORKGROUP};
import package::parts::walk::fetch_batch;

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read> input_buffer: array<cells::input::Cell>;
@group(0) @binding(25) var<storage, read> addend_buffer: array<cells::addend::Cell>;
@group(0) @binding(29) var<storage, read> broadcast_addend_buffer: array<cells::broadcast_addend::Cell>;
@group(0) @binding(2) var<storage, read> residual_buffer: array<cells::residual::Cell>;
@group(0) @binding(4) var<storage, read_write> output_buffer: array<cells::output::Cell>;
@group(0) @binding(26) var<storage, read_write> sum_buffer: array<cells::sum::Cell>;
@group(0) @binding(7) var<storage, read> scale_buffer: array<cells::scale::Cell>;
@group(0) @binding(8) var<storage, read> bias_buffer: array<cells::bias::Cell>;
@group(0) @binding(11) var<storage, read> lengths_buffer: array<cells::lengths::Cell>;
@group(0) @binding(12) var<storage, read_write> statistics_buffer: array<cells::statistics::Cell>;
// The backward pass reads the statistics, and has these in place of the output.
@group(0) @binding(3) var<storage, read> grad_output_buffer: array<cells::grad_output::Cell>;
@group(0) @binding(27) var<storage, read> grad_sum_buffer: array<cells::grad_sum::Cell>;
@group(0) @binding(5) var<storage, read_write> grad_input_buffer: array<cells::grad_input::Cell>;
@group(0) @binding(28) var<storage, read_write> grad_addend_buffer: array<cells::grad_addend::Cell>;
@group(0) @binding(6) var<storage, read_write> grad_residual_buffer: array<cells::grad_residual::Cell>;
@group(0) @binding(13) var<storage, read_write> sums_buffer: array<cells::sums::Cell>;
@group(0) @binding(14) var<storage, read_write> grad_scale_buffer: array<cells::grad_scale::Cell>;
@group(0) @binding(15) var<storage, read_write> grad_bias_buffer: array<cells::grad_bias::Cell>;

// For each quad that an invocation holds, the sums for the gradients of the bias and the scale.
alias ColumnSums = array<array<array<vec4f, 2>, QUADS>, SLOTS>;

@compute @workgroup_size(WORKGROUP)
fn fused_rows(invocation: Invocation, @builtin(workgroup_id) workgroup: vec3u) {
    let me = member_of(invocation, workgroup);
    @if(column_sums) var column_sums: ColumnSums;
    @if(!several_runs) normalize_run(me.team, me.exists, me);
    @else for (var turn = 0u; turn < job.rounds; turn++) {
        let run = me.team * job.rounds + turn;
        let exists = me.exists & (run < job.rows);
        @if(column_sums) normalize_run(min(run, job.rows - 1u), exists, me, &column_sums);
        @else normalize_run(min(run, job.rows - 1u), exists, me);
    }
    @if(column_sums) store_column_sums(column_sums, me);
}

fn normalize_run(run: u32, exists: bool, me: Member, @if(column_sums) column_sums: ptr<function, ColumnSums>) {
    let walk = walk_along(run, 0u, 1u, me.rank);
    let batch = fetch_batch(walk);
    @if(ragged) let edge = fetch_own_edge(run, 0u, me.rank);

    let basis = direction::basis_for(batch, walk, me);
    var sums = add_batch(Sums(), basis, batch);
    @if(ragged) { sums = add_slot(sums, basis, edge.slot); }
    let totals = team_totals(sums, basis, walk, me);
    let coefficients = direction::own_coefficients(basis, totals.summary, walk.origin);

    if exists {
        @if(column_sums) for (var slot = 0u; slot < SLOTS; slot++) {
            for (var quad = 0u; quad < QUADS; quad++) {
                let terms = direction::parameter_terms(basis, batch[slot], quad);
                (*column_sums)[slot][quad][0] += terms[0];
                (*column_sums)[slot][quad][1] += terms[1];
            }
        }
        store_held(batch, walk, coefficients);
        @if(stores_edges) if edge.slot.exists {
            direction::store_lanes(for_results(edge.slot, edge.slot.site), edge.inside, coefficients);
        }
        if me.rank == 0u {
            store_summary(run, totals.summary);
            store_channel_sums(run, totals);
        }
    }
}

fn store_column_sums(column_sums: ColumnSums, me: Member) {
    for (var slot = 0u; slot < SLOTS; slot++) {
        let column = (slot * TEAM + me.rank) * LANES;
        if me.exists && column < job.length {
            for (var quad = 0u; quad < QUADS; quad++) {
                direction::store_parameter_sums(me.team * job.length + column + quad * 4u, QUAD_LANES, column_sums[slot][quad]);
            }
        }
    }
}
