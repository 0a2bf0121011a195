// The rows pattern: a team of neighbouring invocations walks a contiguous run within one set.
//
// A run need not start or end on a unit boundary. Its team loads whole units and masks the lanes
// of the neighbouring runs.

struct Run {
    // Elements, and the units that hold them. Both are empty for a run that does not exist.
    bounds: vec2<u32>,
    first_unit: u32,
    end_unit: u32,
    site: Site,
    // Right for the whole run if the channel never changes along it.
    coefficients: Coefficients,
    valid_positions: u32,
}

fn run_at(index: u32) -> Run {
    let exists = index < job.tiling.runs;
    let start = job.piece.lead + select(0u, index, exists) * job.tiling.run_length;
    let end = start + select(0u, job.tiling.run_length, exists);
    let site = locate(start);
    var statistics: Statistics;
    if BACKWARD {
        statistics = statistics_of_one(stored_set(set_of(site)));
    }
    let valid = valid_positions(site.sample);
    return Run(
        vec2(start, end),
        start / LANES,
        select(0u, divide_up(end, LANES), exists),
        site,
        coefficients_of(statistics, vec4(site.sample), vec4(site.channel), false, vec4(start + valid)),
        valid,
    );
}

fn run_quad_coefficients(run: Run, first: u32) -> Coefficients {
    if CHANNEL_CHANGES == NEVER {
        return run.coefficients;
    }
    let offset = max(quad_from(first), vec4(run.bounds.x)) - run.bounds.x;
    var line = offset;
    if CHANNEL_CHANGES == EVERY_LINE {
        line = select(vec4(offset.x / job.piece.inner), offset / job.piece.inner, RAGGED);
    }
    return coefficients_of(
        run.coefficients.statistics,
        vec4(run.site.sample),
        run.site.channel + line,
        CHANNEL_CHANGES == EVERY_ELEMENT && !RAGGED,
        run.bounds.x + line * job.piece.inner + run.valid_positions,
    );
}

fn run_terms(run: Run, unit: u32, quad: u32, operands: Operands, masked: bool) -> Terms {
    return terms_within(unit, quad, operands, run_quad_coefficients(run, unit * LANES + quad * 4u), run.bounds, masked);
}

fn summarize_unit(run: Run, unit: u32, operands: Operands, masked: bool) -> Summary {
    let low = summarize(run_terms(run, unit, 0u, operands, masked));
    if TWO_QUADS {
        return combine(low, summarize(run_terms(run, unit, 1u, operands, masked)));
    }
    return low;
}

fn straddles(run: Run, unit: u32) -> bool {
    return RAGGED && (unit * LANES < run.bounds.x || (unit + 1u) * LANES > run.bounds.y);
}

fn absorb_unit(summary: Summary, run: Run, unit: u32, operands: Operands) -> Summary {
    if unit >= run.end_unit {
        return summary;
    }
    // Masks double the cost of moments, so whole units get code without them.
    if LENGTHS || (BACKWARD && RAGGED) || straddles(run, unit) {
        return combine(summary, summarize_unit(run, unit, operands, true));
    }
    return combine(summary, summarize_unit(run, unit, operands, false));
}

fn run_results(run: Run, unit: u32, operands: Operands) -> Results {
    var coefficients: UnitCoefficients;
    coefficients[0] = run_quad_coefficients(run, unit * LANES);
    if TWO_QUADS { coefficients[1] = run_quad_coefficients(run, unit * LANES + 4u); }
    return unit_results(unit, operands, coefficients);
}
