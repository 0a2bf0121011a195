// Stage 2: joins partial summaries, in a fixed order, across chunks, across a group's channels and
// across the batch. A team of invocations makes each result.

@compute @workgroup_size(WORKGROUP)
fn merge(invocation: Invocation, place: GridPlace) {
    let workgroup = begin(invocation, place);
    let team = job.tiling.team;
    let shape = job.merge;
    let result = workgroup * (WORKGROUP / team) + thread / team;
    let row = result / shape.results_per_row;
    let in_row = result % shape.results_per_row;
    let part_stride = shape.results_per_row * shape.span;
    let first = job.tiling.partials_at + row * shape.parts * part_stride + in_row * shape.span;
    let count = select(0u, shape.parts * shape.span, result < shape.results);

    var summary = Summary();
    for (var index = thread % team; index < count; index += team) {
        summary = combine(summary, table[first + index / shape.span * part_stride + index % shape.span]);
    }
    summary = reduce(summary, 1u, team);

    if thread % team == 0u && result < shape.results {
        let at = shape.results_at + row * shape.result_stride + in_row;
        if shape.accumulates != 0u {
            summary = combine(table[at], summary);
        }
        write_table(at, summary);
    }
}
