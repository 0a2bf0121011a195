// Stage 3: the elementwise pass. It walks memory flat, in aligned units, whatever the layout, so
// every unit has one writer.
//
// An invocation's units are `period` apart, and it looks coefficients up again only when it leaves
// a run. With channels first, a run is a plane. With channels last, a run is a sample, and the
// period is a whole number of pixels, so that each lane stays in its channel. In layer norm, a run
// is a row.

// The unit that the coefficients were looked up for, and whether it lies within one run.
struct Lookup {
    unit: u32,
    site: Site,
    is_whole: bool,
    coefficients: UnitCoefficients,
}

fn look_up(unit: u32, is_whole: bool) -> Lookup {
    return Lookup(unit, locate(unit * LANES), is_whole, unit_coefficients(unit, OWN_SAMPLE));
}

// Along a row of layer norm the statistics stay, but the parameters change.
fn coefficients_at(unit: u32, quad: u32, lookup: Lookup) -> Coefficients {
    if ROW_SETS && (!RAGGED || lookup.is_whole) {
        let channel = lookup.site.channel + (unit - lookup.unit) * LANES + quad * 4u;
        return coefficients_of(lookup.coefficients[0].statistics, vec4(lookup.site.sample), quad_from(channel), !RAGGED, vec4(0u));
    }
    return lookup.coefficients[quad];
}

fn finish(unit: u32, stop: u32, operands: Operands, lookup: Lookup) {
    if unit < stop {
        let own = array(coefficients_at(unit, 0u, lookup), coefficients_at(unit, 1u, lookup));
        store_results(unit, unit_results(unit, operands, own), RAGGED);
    }
}

@compute @workgroup_size(WORKGROUP)
fn normalize_units(invocation: Invocation, place: GridPlace) {
    let workgroup = begin(invocation, place);
    if workgroup >= job.tiling.workgroups {
        return;
    }
    // Backwards, to start on what the pass before left in the cache.
    let index = (job.tiling.workgroups - 1u - workgroup) * WORKGROUP + thread;
    let period = job.tiling.period;
    let reach = period * 4u * job.tiling.rounds;
    var unit = index / period * reach + index % period;
    let end = min(unit + reach, divide_up(job.piece.end, LANES));

    var lookup: Lookup;
    var stop = 0u;
    var left = 0u;
    while unit < end {
        let new_run = unit >= stop;
        if new_run {
            left = job.tiling.run_length - (unit * LANES + job.piece.shift) % job.tiling.run_length;
            stop = min(unit + max(left / LANES, 1u), end);
        }
        let batch = load_batch(unit, period, stop);
        if new_run {
            lookup = look_up(unit, left >= LANES);
        }
        finish(unit, stop, batch[0], lookup);
        finish(unit + period, stop, batch[1], lookup);
        finish(unit + 2u * period, stop, batch[2], lookup);
        finish(unit + 3u * period, stop, batch[3], lookup);
        unit += period * min(divide_up(stop - unit, period), 4u);
    }
}

// Only the units that straddle two runs, for kernels that leave those out. Runs are longer than a
// unit, so no two seams share one.
@compute @workgroup_size(WORKGROUP)
fn normalize_seams(invocation: Invocation, place: GridPlace) {
    let seam = begin(invocation, place) * WORKGROUP + thread;
    let boundary = job.piece.lead + seam * job.tiling.run_length;
    if seam <= job.tiling.runs && boundary % LANES != 0u {
        let unit = boundary / LANES;
        finish(unit, unit + 1u, load_operands(unit), look_up(unit, false));
    }
}

// Copies the incoming gradient to a result, which a later dispatch then updates in place. That
// saves a binding on devices with only four.
@compute @workgroup_size(WORKGROUP)
fn copy_gradient(invocation: Invocation, place: GridPlace) {
    let unit = begin(invocation, place) * WORKGROUP + thread;
    if unit * LANES < job.piece.end {
        let gradient = load(GRADIENT, unit);
        store_results(unit, Results(gradient, gradient), true);
    }
}
