// What the host tells one dispatch. `src/plan/uniform.rs` writes it.

import package::kernel::job;

override JOB_TERMS: u32;

// One axis of an operand. It adds `((coordinate + start) / divisor + first) % size * stride` to the
// address.
struct Term {
    start: u32,
    divisor: u32,
    first: u32,
    size: u32,
    @size(16) stride: u32,
}

struct Job {
    eps: f32,
    activation_low: f32,
    activation_high: f32,
    // The batch's weight in running statistics.
    momentum: f32,

    // Constants that the compiler cannot know.
    one: f32,
    zero: u32,
    workgroups: u32,
    // Stands in for `num_workgroups`, which naga's HLSL gets wrong outside an entry point.
    grid_width: u32,

    // The piece is an array [samples, rows, length], which starts `lead` lanes into a vector.
    rows: u32,
    length: u32,
    lead: u32,
    // Channels that share statistics.
    group: u32,

    teams: u32,
    // Teams that share a run, a column or a list of partials.
    chunks: u32,
    // Batches that an invocation loads, one after another.
    rounds: u32,
    // Columns: rows that neighbouring teams take in turn. Normalize: invocations side by side.
    interleave: u32,

    // Columns: teams in a workgroup, and columns of vectors in all samples together, or in an image.
    tile: u32,
    columns: u32,
    // Cooperative: how often to look for other workgroups' results before giving up.
    patience: u32,
    scale_offset: f32,

    // For each operand, where it starts in its binding. For a single number, its bits.
    bases: array<vec4u, 8>,
    terms: array<Term, JOB_TERMS>,
}

// The coordinates of a vector's first element, and the vector's number in the piece.
alias Site = vec4u;
const VECTOR = 0u;
const SAMPLE = 1u;
const ROW = 2u;
const COLUMN = 3u;

// Grids too long for one dimension are folded into two, and may overshoot.
fn workgroup_index(id: vec3u) -> u32 {
    return id.y * job.grid_width + id.x;
}
