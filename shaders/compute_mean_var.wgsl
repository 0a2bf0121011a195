// Stage 1: reduces chunks of the tensor to partial summaries, which `merge.wgsl` then joins.
//
// Many workgroups share a plane, so a few large planes fill the GPU. In the backward pass the same
// code sums gradients.

// One partial for each chunk of each run.
@compute @workgroup_size(WORKGROUP)
fn compute_mean_var_rows(invocation: Invocation, place: GridPlace) {
    let workgroup = begin(invocation, place);
    let team = job.tiling.team;
    let partial = workgroup * (WORKGROUP / team) + thread / team;
    let run = run_at(partial / job.tiling.chunks);
    var unit = run.first_unit + partial % job.tiling.chunks * job.tiling.rounds * 4u * team + thread % team;
    var summary = Summary();
    for (var turn = 0u; turn < job.tiling.rounds; turn++) {
        let batch = load_batch(unit, team, run.end_unit);
        summary = absorb_unit(summary, run, unit, batch[0]);
        summary = absorb_unit(summary, run, unit + team, batch[1]);
        summary = absorb_unit(summary, run, unit + 2u * team, batch[2]);
        summary = absorb_unit(summary, run, unit + 3u * team, batch[3]);
        unit += 4u * team;
    }
    summary = reduce(summary, 1u, team);
    if thread % team == 0u && run.end_unit != 0u {
        write_table(job.tiling.partials_at + partial, summary);
    }
}

// One partial for each lane of each column in each chunk of rows.
@compute @workgroup_size(WORKGROUP)
fn compute_mean_var_columns(invocation: Invocation, place: GridPlace) {
    enter_column(begin(invocation, place), 4u * job.tiling.rounds);
    for (var turn = 0u; turn < job.tiling.rounds; turn++) {
        let first = column.first_unit + turn * 4u * column.stride;
        absorb_batch(first, load_batch(first, column.stride, column.end_unit));
    }
    let summary = reduce_columns();
    if owns_lane() {
        write_lane_partial(summary);
    }
}
