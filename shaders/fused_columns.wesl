// All three stages in one dispatch, for channels-last samples whose columns fit in registers: one
// read, one write.
//
// A team loads every row of one column of vectors, reduces each lane, and writes the results from
// the same registers. With `groups`, a workgroup's columns are whole groups of channels, and the
// teams merge their lanes through workgroup memory.
//
// An odd number of 16-bit channels puts two columns in one word, which then takes atomics. With
// `owns_words`, one invocation instead takes `job.rounds` columns in turn, which end on a word.
//
// `parts/variant.wesl` has the flags and constants, and `docs/architecture.md` defines the words.

import package::cells;
@if(backward) import package::parts::backward as direction;
@else import package::parts::forward as direction;
import package::parts::columns::walk_down_column;
import package::parts::held::store_held;
import package::parts::job::Job;
import package::parts::reduction::{add_batch, store_channel_sums, store_summary, team_totals, Sums};
import package::parts::team::{member_of, Invocation, Member, SPACING};
import package::parts::variant::{Bits, Records, LANES, LANE_NUMBERS, WORKGROUP};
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
@group(0) @binding(14) var<storage, read_write> grad_scale_buffer: array<cells::grad_scale::Cell>;
@group(0) @binding(15) var<storage, read_write> grad_bias_buffer: array<cells::grad_bias::Cell>;

@compute @workgroup_size(WORKGROUP)
fn fused_columns(invocation: Invocation, @builtin(workgroup_id) workgroup: vec3u) {
    let me = member_of(invocation, workgroup);
    @if(!owns_words) normalize_column(me);
    @else for (var turn = 0u; turn < job.rounds; turn++) {
        let column = me.team * job.rounds + turn;
        var now = me;
        now.team = min(column, job.columns - 1u);
        now.exists &= column < job.columns;
        normalize_column(now);
    }
}

fn normalize_column(me: Member) {
    let walk = walk_down_column(me.team, me.rank);
    let batch = fetch_batch(walk);

    let basis = direction::basis_for(batch, walk, me);
    let totals = team_totals(add_batch(Sums(), basis, batch), basis, walk, me);
    @if(groups) let summary = merge_groups(totals.summary, me);
    @else let summary = totals.summary;

    if me.exists {
        store_held(batch, walk, direction::own_coefficients(basis, summary, walk.origin));
        if me.rank == 0u {
            @if(groups) store_groups(me.team, summary);
            @else store_summary(me.team, summary);
            store_channel_sums(me.team, totals);
        }
    }
}

// One for each channel of the workgroup.
var<workgroup> channels: array<Bits, SPACING * LANES>;

fn post_channels(first: u32, summary: direction::Summary, me: Member) {
    let records = direction::to_records(summary);
    if me.rank == 0u {
        for (var lane = 0u; lane < LANES; lane++) {
            channels[first + lane] = records[lane];
        }
    }
    workgroupBarrier();
}

fn read_channels(which: vec4u) -> direction::Summary {
    var records: Records;
    for (var lane = 0u; lane < LANES; lane++) {
        records[lane] = channels[which[lane]];
    }
    return direction::from_records(records);
}

// For each lane, the summary of its whole group.
fn merge_groups(own: direction::Summary, me: Member) -> direction::Summary {
    let first = me.thread % SPACING * LANES;
    post_channels(first, own, me);
    var merged: direction::Summary;
    if me.exists && me.rank == 0u {
        let starts = (first + LANE_NUMBERS) / job.group * job.group;
        for (var member = 0u; member < job.group; member++) {
            merged = direction::combine(merged, read_channels(starts + member));
        }
    }
    workgroupBarrier();
    post_channels(first, merged, me);
    return read_channels(first + LANE_NUMBERS);
}

fn store_groups(team: u32, summary: direction::Summary) {
    let records = direction::to_records(summary);
    for (var lane = 0u; lane < LANES; lane++) {
        let channel = team * LANES + lane;
        if channel % job.group == 0u {
            direction::store_record(channel / job.group, records[lane]);
        }
    }
}
