// One read and one write for contiguous sets too large for a workgroup.
//
// Each workgroup holds a chunk of a run in registers, posts the chunk's moments in a mailbox, and
// collects those of the run's other chunks. Workgroups need not run at the same time, so every wait
// is bounded:
//
// 1. A workgroup that gives up helps. It draws tickets, each good for one chunk, and posts the
//    moments of those that are still missing. No chunk has two helpers, so a run is read at most
//    three times: by owners, by helpers, and by helpers for their own chunks again.
// 2. When tickets run out, every missing chunk is with a workgroup that has started, so it waits again.
// 3. Only if a device stalls such a workgroup does it read what is still missing itself.
//
// Every chunk goes through the same code whoever reads it, so the bits do not depend on who did.
//
// `parts/variant.wesl` has the flags and constants, and `docs/architecture.md` defines the words.

import package::cells;
import package::operands::mailbox;
import package::parts::forward::{basis_for, from_records, own_coefficients, store_record, to_records, Basis};
import package::parts::held::store_held;
import package::parts::job::{workgroup_index, Job};
import package::parts::reduction::{add_batch, add_slot, team_totals, Sums};
import package::parts::rows::{fetch_own_edge, walk_along};
import package::parts::team::{member_of, Invocation, Member};
import package::parts::team_merge::team_merge;
import package::parts::variant::{Bits, Records, WORKGROUP};
import package::parts::walk::{fetch_batch, Batch};

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read> input_buffer: array<cells::input::Cell>;
@group(0) @binding(25) var<storage, read> addend_buffer: array<cells::addend::Cell>;
@group(0) @binding(29) var<storage, read> broadcast_addend_buffer: array<cells::broadcast_addend::Cell>;
@group(0) @binding(2) var<storage, read> residual_buffer: array<cells::residual::Cell>;
@group(0) @binding(4) var<storage, read_write> output_buffer: array<cells::output::Cell>;
@group(0) @binding(26) var<storage, read_write> sum_buffer: array<cells::sum::Cell>;
@group(0) @binding(7) var<storage, read> scale_buffer: array<cells::scale::Cell>;
@group(0) @binding(8) var<storage, read> bias_buffer: array<cells::bias::Cell>;
@group(0) @binding(11) var<storage, read> lengths_buffer: array<cells::lengths::Cell>;
@group(0) @binding(12) var<storage, read_write> statistics_buffer: array<cells::statistics::Cell>;
@group(0) @binding(21) var<storage, read_write> mailbox_buffer: array<cells::mailbox::Cell>;

const NONE = 0xffffffffu;

// Invocation `n` collects the moments of chunk `n`.
struct Collector {
    record: Bits,
    missing: bool,
    // Looks that are left for the first wait, and for the second.
    patience: vec2u,
}

@compute @workgroup_size(WORKGROUP)
fn cooperative(invocation: Invocation, @builtin(workgroup_id) workgroup: vec3u) {
    let me = member_of(invocation, workgroup);
    let run = me.team / job.chunks;
    // Browsers must see that the loop's barriers depend only on the workgroup's number.
    let own = min(workgroup_index(workgroup), job.teams - 1u) % job.chunks;

    var collector = Collector(Bits(), me.rank < job.chunks, vec2(job.patience));
    var batch: Batch;
    var chunk = own;
    loop {
        let walk = walk_along(run, chunk, 1u, me.rank);
        batch = fetch_batch(walk);
        let basis = basis_for(batch, walk, me);
        var sums = add_batch(Sums(), basis, batch);
        @if(ragged) { sums = add_slot(sums, basis, fetch_own_edge(run, chunk, me.rank).slot); }
        let record = to_records(team_totals(sums, basis, walk, me).summary)[0];
        if me.rank == chunk {
            post(run, chunk, record);
            collector.record = record;
            collector.missing = false;
        }

        let next = next_chunk(&collector, run, own, me);
        if next == NONE && chunk == own {
            break;
        }
        // The registers must end up holding this workgroup's own chunk.
        chunk = select(next, own, next == NONE);
    }

    let whole = team_merge(collector.record, me);
    if me.exists {
        let moments = from_records(Records(whole, whole, whole, whole));
        let walk = walk_along(run, own, 1u, me.rank);
        store_held(batch, walk, own_coefficients(Basis(), moments, walk.origin));
        if own == 0u && me.rank == 0u {
            store_record(run, whole);
        }
    }
}

// The chunk to read next, or `NONE` once the moments of all are collected.
fn next_chunk(collector: ptr<function, Collector>, run: u32, own: u32, me: Member) -> u32 {
    (*collector).patience.x = collect(collector, (*collector).patience.x, run, me);
    if first_missing((*collector).missing, own, me) == NONE {
        return NONE;
    }
    if me.rank == 0u {
        agreed = claim(run);
    }
    let claimed = workgroupUniformLoad(&agreed);
    if claimed != NONE {
        return claimed;
    }
    (*collector).patience.y = collect(collector, (*collector).patience.y, run, me);
    return first_missing((*collector).missing, own, me);
}

// A run has a record for each chunk in the mailbox, and then one whose first word counts tickets.
fn mailbox_index(run: u32, chunk: u32) -> u32 {
    return mailbox::base() + run * (job.chunks + 1u) + chunk;
}

// Atomics are relaxed, so no flag can vouch for other words. Each word is posted inverted and
// vouches for itself by not being zero. The all-ones pattern is a NaN, and is posted as another.
fn post(run: u32, chunk: u32, record: Bits) {
    cells::mailbox::write(mailbox_index(run, chunk), max(~record, Bits(1u)));
}

// Looks once, and again for as long as it has patience. Returns what is left of that.
fn collect(collector: ptr<function, Collector>, patience: u32, run: u32, me: Member) -> u32 {
    var left = patience + 1u;
    for (; (*collector).missing && left > 0u; left--) {
        let words = cells::mailbox::read(mailbox_index(run, me.rank));
        (*collector).record = ~words;
        (*collector).missing = any(words == Bits());
    }
    return max(left, 1u) - 1u;
}

// A chunk that no one else will help with. The last ones are the least likely to have started.
fn claim(run: u32) -> u32 {
    var chunk = NONE;
    loop {
        let ticket = cells::mailbox::count_up(mailbox_index(run, job.chunks) * 4u);
        if ticket >= job.chunks {
            break;
        }
        if cells::mailbox::read(mailbox_index(run, job.chunks - 1u - ticket)).x == 0u {
            chunk = job.chunks - 1u - ticket;
            break;
        }
    }
    return chunk;
}

var<workgroup> nearest_missing: atomic<u32>;
var<workgroup> agreed: u32;

// The first missing chunk after this workgroup's own, so that workgroups pick different ones.
fn first_missing(missing: bool, own: u32, me: Member) -> u32 {
    if me.rank == 0u { atomicStore(&nearest_missing, NONE); }
    workgroupBarrier();
    if missing { atomicMin(&nearest_missing, (me.rank - own) % WORKGROUP); }
    workgroupBarrier();
    if me.rank == 0u { agreed = atomicLoad(&nearest_missing); }
    let distance = workgroupUniformLoad(&agreed);
    return select((own + distance) % WORKGROUP, NONE, distance == NONE);
}
