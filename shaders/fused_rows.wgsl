// All three stages in one dispatch, for contiguous sets that fit in registers: one read, one write.
//
// Each team takes a run, so short runs share a workgroup. Every unit needs a single writer, so a
// workgroup takes enough runs, over several rounds if need be, to end on a unit boundary, and each
// team hands its half of a shared unit to the next.

// Per held unit and quad, the sums of dz and of dz * u over this team's runs.
var<private> column_sums: array<array<mat2x4<f32>, 2>, HELD>;

fn add_quad_column_sums(slot: u32, quad: u32) {
    let terms = run_terms(run, held_unit(slot), quad, held[slot], false);
    column_sums[slot][quad] += mat2x4(terms.value, terms.value * terms.normalized);
}

fn add_column_sums(slot: u32) {
    if held_unit(slot) < run.end_unit {
        add_quad_column_sums(slot, 0u);
        if TWO_QUADS { add_quad_column_sums(slot, 1u); }
    }
}

var<private> first_column_partial: u32;

fn write_quad_column_sums(slot: u32, quad: u32) {
    let team = job.tiling.team;
    let bias = reduce(bitcast<Summary>(column_sums[slot][quad][0]), team, WORKGROUP);
    let scale = reduce(bitcast<Summary>(column_sums[slot][quad][1]), team, WORKGROUP);
    let channel = (slot * team + thread) * LANES + quad * 4u;
    if thread < team && channel < job.tiling.run_length {
        let at = first_column_partial + channel;
        write_table(at, Summary(0u, 0u, bias.x, scale.x));
        write_table(at + 1u, Summary(0u, 0u, bias.y, scale.y));
        write_table(at + 2u, Summary(0u, 0u, bias.z, scale.z));
        write_table(at + 3u, Summary(0u, 0u, bias.w, scale.w));
    }
}

fn write_column_sums(slot: u32) {
    write_quad_column_sums(slot, 0u);
    if TWO_QUADS { write_quad_column_sums(slot, 1u); }
}

// The last team's tail from the round before, which the first team continues.
var<private> carried: Results;

fn join_seams(is_last_run: bool) {
    let teams = WORKGROUP / job.tiling.team;
    let team = thread / job.tiling.team;
    let team_before = (team + teams - 1u) % teams;
    var handed: Results;
    if has(RESULT) { handed.first = relay(tail.results.first, tail.here, team, team_before); }
    if has(SECOND_RESULT) { handed.second = relay(tail.results.second, tail.here, team, team_before); }
    var before = handed;
    if team == 0u {
        before = carried;
        carried = handed;
    }
    if head.here {
        let first = splice(head.unit, run.bounds.x, before.first, head.results.first);
        let second = splice(head.unit, run.bounds.x, before.second, head.results.second);
        store_results(head.unit, Results(first, second), true);
    }
    if tail.here && is_last_run {
        store_results(tail.unit, tail.results, true);
    }
}

@compute @workgroup_size(WORKGROUP)
fn fused_rows(invocation: Invocation, place: GridPlace) {
    let workgroup = begin(invocation, place);
    let teams = WORKGROUP / job.tiling.team;
    for (var turn = 0u; turn < job.tiling.rounds; turn++) {
        // Skipped runs wrap around to numbers that do not exist.
        let index = (workgroup * job.tiling.rounds + turn) * teams + thread / job.tiling.team - job.tiling.skipped_runs;
        run = run_at(index);
        let summary = hold(run.first_unit);
        if thread % job.tiling.team == 0u && index < job.tiling.runs {
            if job.tiling.keeps_sets != 0u { write_table(summaries_at() + index, summary); }
            if job.tiling.keeps_partials != 0u { write_table(job.tiling.partials_at + index, summary); }
        }
        if COLUMN_SUMS { each_add_column_sums(); }
        release(summary);
        if RAGGED && job.tiling.seams_apart == 0u {
            join_seams(index + 1u == job.tiling.runs);
        }
    }
    if COLUMN_SUMS && workgroup < job.tiling.workgroups {
        first_column_partial = job.tiling.partials_at + workgroup * job.tiling.run_length;
        each_write_column_sums();
    }
}
