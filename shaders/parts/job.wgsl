// What the host tells one dispatch. `src/gpu/job.rs` mirrors these structs.
//
// A kernel sees a piece of the tensor as a dense array [samples, outer, channels, inner], cut into
// 16-byte units. Elements are numbered from the start of the piece's first unit.

alias Unit = vec4<u32>;

// What a reduction carries: moments in the forward pass, gradient sums in the backward pass.
// All bits zero is the empty summary of both.
alias Summary = vec4<u32>;

// Statistics include a mean. False for RMS norm.
override CENTRED: bool = true;
// Mean and variance are parameters, as in batch-norm inference.
override FROZEN: bool = false;
// Scale and bias are arrays in the table, not single numbers.
override SCALE_ARRAY: bool = false;
override BIAS_ARRAY: bool = false;
// Samples have valid lengths.
override LENGTHS: bool = false;
// Runs or channels may end inside a unit.
override RAGGED: bool = false;
// Some tensor has gaps.
override STRIDED: bool = false;
// Each row along `outer` has statistics of its own, as in layer norm.
override ROW_SETS: bool = false;
// A fused backward pass also sums parameter gradients down the columns.
override COLUMN_SUMS: bool = false;
override ACTIVATION: u32 = 0u;
// How often the channel changes along a run.
override CHANNEL_CHANGES: u32 = 0u;
const NEVER = 0u;
const EVERY_ELEMENT = 1u;
const EVERY_LINE = 2u;

// The ports through which a kernel reaches buffers.
const INPUT = 0u;
const RESIDUAL = 1u;
const GRADIENT = 2u;
const RESULT = 3u;
const SECOND_RESULT = 4u;

struct Piece {
    // The piece is elements `lead..end`.
    lead: u32,
    end: u32,
    // Adding `shift` to an element's number counts it from a sample `shift_samples` earlier, which
    // keeps the lanes before `lead` from going negative.
    shift: u32,
    shift_samples: u32,
    samples: u32,
    outer: u32,
    channels: u32,
    inner: u32,
}

// A set is the elements that share statistics.
struct Sets {
    group: u32,
    per_sample: u32,
    per_row: u32,
    moments_at: u32,
    sums_at: u32,
    mean_at: u32,
    var_at: u32,
    unused: u32,
}

struct Parameter {
    at: u32,
    per_sample: u32,
    value: f32,
    unused: u32,
}

struct Lengths {
    at: u32,
    // Positions in one step along the first spatial axis.
    positions: u32,
    first_position: u32,
    along_outer: u32,
}

// How invocations share the piece.
struct Tiling {
    workgroups: u32,
    // Rows and merges: invocations per result. Columns: invocations side by side.
    team: u32,
    // Teams that share a run, or workgroups that share a column.
    chunks: u32,
    // Turns of an invocation's main loop.
    rounds: u32,
    runs: u32,
    run_length: u32,
    // Runs that the first workgroup lacks, so that later ones start on a unit boundary.
    skipped_runs: u32,
    // Units between two that an invocation visits.
    period: u32,
    // Columns: units across one tile.
    tile_units: u32,
    // Units that straddle two runs are left to a later dispatch.
    seams_apart: u32,
    // Where summaries go. A fused kernel writes each kind only if its flag is set.
    partials_at: u32,
    keeps_partials: u32,
    keeps_sets: u32,
    // Cooperative: polls before a workgroup stops waiting.
    patience: u32,
    // Stands in for `num_workgroups`, which naga's HLSL gets wrong outside an entry point.
    grid_width: u32,
    unused: u32,
}

// Partials are an array [rows, parts, results_per_row, span], summed over `parts` and `span`.
struct Merge {
    results: u32,
    results_per_row: u32,
    parts: u32,
    span: u32,
    results_at: u32,
    result_stride: u32,
    accumulates: u32,
    unused: u32,
}

struct Axis {
    size: u32,
    stride: u32,
    // The coordinate of element 0.
    start: u32,
    unused: u32,
}

// Maps element numbers to a binding. Axes run from the innermost.
struct Addressing {
    base: u32,
    rank: u32,
    unused_0: u32,
    unused_1: u32,
    axes: array<Axis, 5>,
}

// One array on its way into or out of the table.
struct Transfer {
    count: u32,
    at: u32,
    format: u32,
    factor: f32,
}

struct Job {
    eps: f32,
    activation_low: f32,
    activation_high: f32,
    // Always 0, which the compiler cannot know.
    zero: u32,
    piece: Piece,
    sets: Sets,
    scale: Parameter,
    bias: Parameter,
    lengths: Lengths,
    tiling: Tiling,
    merge: Merge,
    transfers: array<Transfer, 5>,
    ports: array<Addressing, 5>,
}

@group(0) @binding(0) var<uniform> job: Job;

fn has(port: u32) -> bool {
    return ((PORTS >> port) & 1u) != 0u;
}

// Apart from `Invocation`, because browsers count a whole struct as non-uniform if one member is,
// and then refuse barriers that depend on the workgroup's number.
struct GridPlace {
    @builtin(workgroup_id) workgroup: vec3<u32>,
}

// Grids too long for one dimension are folded into two, and may overshoot.
fn workgroup_index(place: GridPlace) -> u32 {
    return place.workgroup.y * job.tiling.grid_width + place.workgroup.x;
}

fn divide_up(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

// The numbers of four elements in a row.
fn quad_from(first: u32) -> vec4<u32> {
    return first + vec4(0u, 1u, 2u, 3u);
}
