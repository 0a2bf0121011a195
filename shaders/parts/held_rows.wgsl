// A team's share of a run, kept in registers between the reduction and the results.
//
// Registers need constant indices, so the prelude defines `each_f()` as `f(0u); f(1u); ...` for
// the functions below.

var<private> run: Run;
var<private> first_held: u32;
var<private> held: array<Operands, HELD>;
var<private> held_summary: Summary;

// The results for the units that this run shares with the one before and the one after.
struct Seam {
    here: bool,
    unit: u32,
    results: Results,
}
var<private> head: Seam;
var<private> tail: Seam;

fn held_unit(slot: u32) -> u32 {
    return first_held + slot * job.tiling.team;
}

fn load_held(slot: u32) {
    if held_unit(slot) < run.end_unit {
        held[slot] = load_operands(held_unit(slot));
    }
}

fn absorb_held(slot: u32) {
    held_summary = absorb_unit(held_summary, run, held_unit(slot), held[slot]);
}

// Loads the team's units from `first_unit` on, and returns their summary.
fn hold(first_unit: u32) -> Summary {
    first_held = first_unit + thread % job.tiling.team;
    held_summary = Summary();
    each_load_held();
    each_absorb_held();
    return reduce(held_summary, 1u, job.tiling.team);
}

fn store_held(slot: u32) {
    let unit = held_unit(slot);
    if unit >= run.end_unit {
        return;
    }
    var operands = held[slot];
    if !BACKWARD {
        // Moments do not need the residual, so it takes no registers until now.
        operands.residual = load(RESIDUAL, unit);
    }
    let results = run_results(run, unit, operands);
    if !straddles(run, unit) {
        store_results(unit, results, false);
    } else if slot == 0u && unit * LANES < run.bounds.x {
        head = Seam(true, unit, results);
    } else {
        tail = Seam(true, unit, results);
    }
}

// Stores the results of all held units but the seams, given the summary of the whole run.
fn release(summary: Summary) {
    run.coefficients.statistics = statistics_of_one(completed_set(set_of(run.site), summary));
    head.here = false;
    tail.here = false;
    each_store_held();
}
