// All three stages in one dispatch, for channels-last tensors whose planes fit in registers.
//
// A workgroup holds every row of a few columns of one sample: whole groups, in whole units. The
// prelude defines `each_f()` as `f(0u); f(1u); ...` for the functions that take a slot.

var<private> batches: array<array<Operands, 4>, HELD / 4u>;
// One for each channel of the tile.
var<workgroup> tile_summaries: array<Summary, WORKGROUP>;

fn batch_unit(slot: u32) -> u32 {
    return column.first_unit + slot * 4u * column.stride;
}

fn load_rows(slot: u32) {
    batches[slot] = load_batch(batch_unit(slot), column.stride, column.end_unit);
}

fn absorb_rows(slot: u32) {
    absorb_batch(batch_unit(slot), batches[slot]);
}

fn store_row(unit: u32, held: Operands) {
    if unit < column.end_unit {
        var operands = held;
        if !BACKWARD { operands.residual = load(RESIDUAL, unit); }
        store_results(unit, unit_results(unit, operands, column_coefficients), false);
    }
}

fn store_rows(slot: u32) {
    store_row(batch_unit(slot), batches[slot][0]);
    store_row(batch_unit(slot) + column.stride, batches[slot][1]);
    store_row(batch_unit(slot) + 2u * column.stride, batches[slot][2]);
    store_row(batch_unit(slot) + 3u * column.stride, batches[slot][3]);
}

fn lane_site(lane: u32) -> Site {
    return Site(column.sample, 0u, column.offset * LANES + lane, 0u);
}

fn lane_in_tile(lane: u32) -> u32 {
    return thread % job.tiling.team * LANES + lane;
}

fn lane_record(lane: u32) -> SetRecord {
    return completed_set(set_of(lane_site(lane)), tile_summaries[lane_in_tile(lane)]);
}

fn complete_quad(quad: u32) {
    let lane = quad * 4u;
    let site = lane_site(lane);
    let statistics = statistics_of(lane_record(lane), lane_record(lane + 1u), lane_record(lane + 2u), lane_record(lane + 3u));
    column_coefficients[quad] = coefficients_of(statistics, vec4(site.sample), quad_from(site.channel), true, vec4(valid_end_at(site)));
}

@compute @workgroup_size(WORKGROUP)
fn fused_columns(invocation: Invocation, place: GridPlace) {
    enter_column(begin(invocation, place), HELD);
    each_load_rows();
    each_absorb_rows();
    var summary = reduce_columns();

    let own = lane_in_tile(tile_row());
    if owns_lane() {
        tile_summaries[own] = summary;
        if job.tiling.keeps_partials != 0u { write_lane_partial(summary); }
    }
    workgroupBarrier();
    let group = job.sets.group;
    if group > 1u {
        if owns_lane() {
            summary = Summary();
            for (var member = 0u; member < group; member++) {
                summary = combine(summary, tile_summaries[own - own % group + member]);
            }
        }
        workgroupBarrier();
        if owns_lane() { tile_summaries[own] = summary; }
        workgroupBarrier();
    }
    if owns_lane() && own % group == 0u && job.tiling.keeps_sets != 0u {
        write_table(summaries_at() + set_of(lane_site(tile_row())), summary);
    }

    complete_quad(0u);
    if TWO_QUADS { complete_quad(1u); }
    each_store_rows();
}
