// The columns pattern: each invocation walks down one column of units, so each of its lanes stays
// in one channel.
//
// Rows are `period` units long, a whole number of pixels, so this also holds for channel counts
// that do not fill units. A workgroup covers a tile `team` invocations wide.

struct Column {
    sample: u32,
    chunk: u32,
    // The column's place in the row, in units.
    offset: u32,
    exists: bool,
    // The sample's elements.
    bounds: vec2<u32>,
    first_unit: u32,
    end_unit: u32,
    // Units from one of this invocation's rows to its next.
    stride: u32,
}

var<private> column: Column;
var<private> column_coefficients: UnitCoefficients;
var<private> lanes: array<Summary, 8>;

fn tile_row() -> u32 {
    return thread / job.tiling.team;
}

// Each invocation visits `rows` rows.
fn enter_column(workgroup: u32, rows: u32) {
    let tiles = divide_up(job.tiling.period, job.tiling.tile_units);
    let band = workgroup / tiles;
    let sample = band / job.tiling.chunks;
    let chunk = band % job.tiling.chunks;
    let in_tile = thread % job.tiling.team;
    let offset = workgroup % tiles * job.tiling.tile_units + in_tile;
    let exists = sample < job.piece.samples && in_tile < job.tiling.tile_units && offset < job.tiling.period;
    let start = job.piece.lead + sample * sample_length();
    let end = start + sample_length();
    let tile_rows = WORKGROUP / job.tiling.team;
    let first_unit = start / LANES + (chunk * rows * tile_rows + tile_row()) * job.tiling.period + offset;
    let end_unit = select(0u, divide_up(end, LANES), exists);
    column = Column(sample, chunk, offset, exists, vec2(start, end), first_unit, end_unit, tile_rows * job.tiling.period);
    if BACKWARD || LENGTHS {
        column_coefficients = unit_coefficients(first_unit, sample);
    }
}

fn column_terms(unit: u32, quad: u32, operands: Operands, masked: bool) -> Terms {
    var coefficients = column_coefficients[quad];
    // Down a column of layer norm the parameters stay, but the statistics change.
    if ROW_SETS && RAGGED {
        coefficients = quad_coefficients(unit * LANES + quad * 4u, column.sample);
    } else if ROW_SETS {
        coefficients.statistics = statistics_of_one(stored_set(unit * LANES / job.piece.channels));
    }
    return terms_within(unit, quad, operands, coefficients, column.bounds, masked);
}

fn absorb_lane(quad: u32, lane: u32, a: Terms, b: Terms, c: Terms, d: Terms) {
    let down = Terms(
        vec4(a.value[lane], b.value[lane], c.value[lane], d.value[lane]),
        vec4(a.normalized[lane], b.normalized[lane], c.normalized[lane], d.normalized[lane]),
        vec4(a.scale[lane], b.scale[lane], c.scale[lane], d.scale[lane]),
        vec4(a.valid[lane], b.valid[lane], c.valid[lane], d.valid[lane]),
    );
    lanes[quad * 4u + lane] = combine(lanes[quad * 4u + lane], summarize(down));
}

fn absorb_quads(first: u32, quad: u32, batch: array<Operands, 4>, masked: bool) {
    let a = column_terms(first, quad, batch[0], masked);
    let b = column_terms(first + column.stride, quad, batch[1], masked);
    let c = column_terms(first + 2u * column.stride, quad, batch[2], masked);
    let d = column_terms(first + 3u * column.stride, quad, batch[3], masked);
    absorb_lane(quad, 0u, a, b, c, d);
    absorb_lane(quad, 1u, a, b, c, d);
    absorb_lane(quad, 2u, a, b, c, d);
    absorb_lane(quad, 3u, a, b, c, d);
}

fn absorb_units(first: u32, batch: array<Operands, 4>, masked: bool) {
    absorb_quads(first, 0u, batch, masked);
    if TWO_QUADS { absorb_quads(first, 1u, batch, masked); }
}

// Adds four of this invocation's rows to its lanes.
fn absorb_batch(first: u32, batch: array<Operands, 4>) {
    if first >= column.end_unit {
        return;
    }
    let whole = first * LANES >= column.bounds.x && (first + 3u * column.stride + 1u) * LANES <= column.bounds.y;
    // Masks double the cost of moments, so whole batches get code without them.
    if LENGTHS || BACKWARD || !whole {
        absorb_units(first, batch, true);
    } else {
        absorb_units(first, batch, false);
    }
}

// Two invocations `distance` apart both hold two lanes. Each ends up with the total of one.
fn trade_lanes(low: Summary, high: Summary, distance: u32) -> Summary {
    let upper = (thread & distance) != 0u;
    return combine(select(low, high, upper), exchange(select(high, low, upper), distance));
}

fn trade_quad(first: u32) -> Summary {
    let distance = job.tiling.team;
    let low = trade_lanes(lanes[first], lanes[first + 1u], distance);
    let high = trade_lanes(lanes[first + 2u], lanes[first + 3u], distance);
    return trade_lanes(low, high, 2u * distance);
}

// Reduces down the tile, and returns the total of lane `tile_row() % LANES`. Halving the lanes at
// each step takes a fraction of the merges of one butterfly per lane.
fn reduce_columns() -> Summary {
    var summary = trade_quad(0u);
    if TWO_QUADS {
        summary = trade_lanes(summary, trade_quad(4u), 4u * job.tiling.team);
    }
    return reduce(summary, LANES * job.tiling.team, WORKGROUP);
}

fn owns_lane() -> bool {
    return column.exists && tile_row() < LANES;
}

// Partials are stored in the order of the sample's elements, wherever in a unit the sample starts.
fn write_lane_partial(summary: Summary) {
    let width = job.tiling.period * LANES;
    let place = (column.offset * LANES + tile_row() + width - column.bounds.x % LANES) % width;
    write_table(job.tiling.partials_at + (column.sample * job.tiling.chunks + column.chunk) * width + place, summary);
}
