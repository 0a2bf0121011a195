// Stage 3 of the split strategy, and all of batch norm for inference: the elementwise pass.
//
//   y = activation((x + addend - mean) * rstd * scale + bias + residual)     see `parts/formula.wesl`
//
// It sees the tensor as runs whatever the layout, and `job.interleave` invocations go side by side
// through each chunk of a run. The planner picks both so that an invocation looks up its
// coefficients once. With channels first, a run is a plane. With channels last, it is a sample, and
// the invocations cover whole pixels, so that each lane stays in its channel. In layer norm it is a
// row, and only the scale and the bias are read again.
//
// With `edges_only`, it writes just the vectors that two runs share, for a fused kernel that cannot.
//
// `parts/variant.wesl` has the flags and constants, and `docs/architecture.md` defines the words.

import package::cells;
@if(backward) import package::parts::backward as direction;
@else import package::parts::forward as direction;
import package::parts::integer::divide;
import package::parts::job::{workgroup_index, Job};
import package::parts::rows::{body_of, fetch_edge, STEP};
import package::parts::variant::{BUNDLE, SLOTS, WORKGROUP};
import package::parts::walk::{fetch, Slot};

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read> input_buffer: array<cells::input::Cell>;
@group(0) @binding(25) var<storage, read> addend_buffer: array<cells::addend::Cell>;
@group(0) @binding(29) var<storage, read> broadcast_addend_buffer: array<cells::broadcast_addend::Cell>;
@group(0) @binding(2) var<storage, read> residual_buffer: array<cells::residual::Cell>;
@group(0) @binding(4) var<storage, read_write> output_buffer: array<cells::output::Cell>;
@group(0) @binding(26) var<storage, read_write> sum_buffer: array<cells::sum::Cell>;
@group(0) @binding(7) var<storage, read> scale_buffer: array<cells::scale::Cell>;
@group(0) @binding(8) var<storage, read> bias_buffer: array<cells::bias::Cell>;
@group(0) @binding(9) var<storage, read> mean_buffer: array<cells::mean::Cell>;
@group(0) @binding(10) var<storage, read> variance_buffer: array<cells::variance::Cell>;
@group(0) @binding(11) var<storage, read> lengths_buffer: array<cells::lengths::Cell>;
@group(0) @binding(12) var<storage, read> statistics_buffer: array<cells::statistics::Cell>;
// An image may be a texture instead. The linker fills in the output's format.
@group(0) @binding(1) var input_image: texture_2d<f32>;
@group(0) @binding(4) var output_image: texture_storage_2d<rgba8unorm, write>;
// The backward pass has these in place of the output.
@group(0) @binding(3) var<storage, read> grad_output_buffer: array<cells::grad_output::Cell>;
@group(0) @binding(27) var<storage, read> grad_sum_buffer: array<cells::grad_sum::Cell>;
@group(0) @binding(5) var<storage, read_write> grad_input_buffer: array<cells::grad_input::Cell>;
@group(0) @binding(28) var<storage, read_write> grad_addend_buffer: array<cells::grad_addend::Cell>;
@group(0) @binding(6) var<storage, read_write> grad_residual_buffer: array<cells::grad_residual::Cell>;
@group(0) @binding(13) var<storage, read> sums_buffer: array<cells::sums::Cell>;

@compute @workgroup_size(WORKGROUP)
fn normalize(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) workgroup: vec3u) {
    // Backwards, to start on what the pass before left in the cache.
    let from_end = job.workgroups - 1u - workgroup_index(workgroup);
    let team = divide(from_end * WORKGROUP + thread, job.interleave);
    if from_end >= job.workgroups || team.quotient >= job.teams {
        return;
    }
    let run = divide(team.quotient, job.chunks);
    @if(!edges_only) normalize_chunk(run.quotient, run.rest, team.rest);
    @if(ragged) if run.rest == 0u && team.rest == 0u {
        normalize_edges(run.quotient);
    }
}

// From an invocation's first vector to a later one.
fn distance_to(slot: u32) -> u32 {
    return slot / BUNDLE * BUNDLE * job.interleave + slot % BUNDLE;
}

fn normalize_chunk(run: u32, chunk: u32, rank: u32) {
    let body = body_of(run);
    let reach = job.rounds * SLOTS * job.interleave;
    let end = min((chunk + 1u) * reach, body.vectors);
    var vector = chunk * reach + rank * BUNDLE;
    var coefficients = direction::stored_coefficients(body.first + vector * STEP);
    let usual = direction::for_usual_path(coefficients);

    // The usual path takes whole batches, all of whose loads are in flight at once. It leaves overflow
    // and NaN in 16-bit results to the loop below.
    for (; vector + distance_to(SLOTS - 1u) < end; vector += SLOTS * job.interleave) {
        var slots: array<Slot, SLOTS>;
        for (var slot = 0u; slot < SLOTS; slot++) {
            slots[slot] = fetch(body.first + (vector + distance_to(slot)) * STEP, true);
        }
        if !direction::store_usual(slots, usual) {
            break;
        }
    }

    // What is left: less than a batch, or all from the first overflow or NaN on.
    if vector < end {
        // Looking the coefficients up again frees their registers above.
        @if(folds) { coefficients = direction::stored_coefficients(body.first + vector * STEP); }
        for (; vector < end; vector += select(1u, distance_to(BUNDLE) - (BUNDLE - 1u), vector % BUNDLE == BUNDLE - 1u)) {
            direction::store(fetch(body.first + vector * STEP, true), coefficients);
        }
    }
}

// A vector must have one writer, so this invocation takes both sides of the boundary before its run.
// Side `2 * n` is the start of run `n`, and the next is its end.
fn normalize_edges(run: u32) {
    let last_side = 2u * run + u32(run + 1u == job.rows);
    for (var side = max(2u * run, 1u) - 1u; side <= last_side; side++) {
        let edge = fetch_edge(side / 2u, side % 2u == 1u, true);
        if edge.slot.exists {
            direction::store_lanes(edge.slot, edge.inside, direction::stored_coefficients(edge.slot.site));
        }
    }
}
