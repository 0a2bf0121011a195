// One read and one write for contiguous sets too large for a workgroup.
//
// Each workgroup holds a chunk of a run in registers, posts the chunk's moments, and collects
// those of the run's other chunks. Workgroups need not run at the same time, so the wait is
// bounded: a workgroup that gives up reads the missing chunks itself. Every chunk goes through
// the same code whoever reads it, so the bits do not depend on who did.

// Atomics are relaxed, so no flag can vouch for other words. Each word is posted inverted and
// vouches for itself by not being zero. The all-ones pattern is a NaN, and is posted as another.
fn post(chunk: u32, summary: Summary) {
    let words = max(~summary, vec4(1u));
    atomicStore(&mailbox[chunk * 4u], words.x);
    atomicStore(&mailbox[chunk * 4u + 1u], words.y);
    atomicStore(&mailbox[chunk * 4u + 2u], words.z);
    atomicStore(&mailbox[chunk * 4u + 3u], words.w);
}

fn peek(chunk: u32) -> vec4<u32> {
    return vec4(
        atomicLoad(&mailbox[chunk * 4u]),
        atomicLoad(&mailbox[chunk * 4u + 1u]),
        atomicLoad(&mailbox[chunk * 4u + 2u]),
        atomicLoad(&mailbox[chunk * 4u + 3u]),
    );
}

@compute @workgroup_size(WORKGROUP)
fn clear_mailbox(invocation: Invocation, place: GridPlace) {
    let word = begin(invocation, place) * WORKGROUP + thread;
    if word < job.tiling.runs * job.tiling.chunks * 4u {
        atomicStore(&mailbox[word], 0u);
    }
}

const NONE = 0xffffffffu;
var<workgroup> nearest_missing: atomic<u32>;
var<workgroup> agreed: u32;

// The first invocation with `missing` from number `start` on, as a value that barriers may depend
// on. Workgroups start at different numbers, so those that give up do not all read the same chunk.
fn first_missing(missing: bool, start: u32) -> u32 {
    if thread == 0u { atomicStore(&nearest_missing, NONE); }
    workgroupBarrier();
    if missing { atomicMin(&nearest_missing, (thread - start) % WORKGROUP); }
    workgroupBarrier();
    if thread == 0u { agreed = atomicLoad(&nearest_missing); }
    let distance = workgroupUniformLoad(&agreed);
    return select((start + distance) % WORKGROUP, NONE, distance == NONE);
}

@compute @workgroup_size(WORKGROUP)
fn cooperative(invocation: Invocation, place: GridPlace) {
    let workgroup = begin(invocation, place);
    if workgroup >= job.tiling.workgroups {
        return;
    }
    let index = workgroup / job.tiling.chunks;
    let first_chunk = index * job.tiling.chunks;
    let own = workgroup - first_chunk;
    run = run_at(index);

    // Invocation `n` collects the summary of chunk `n`.
    var collected = Summary();
    var missing = thread < job.tiling.chunks;
    var patience = job.tiling.patience;
    var chunk = own;
    loop {
        let summary = hold(run.first_unit + chunk * HELD * WORKGROUP);
        if thread == chunk {
            collected = summary;
            missing = false;
            post(first_chunk + chunk, summary);
        }
        for (; missing && patience > 0u; patience--) {
            let words = peek(first_chunk + thread);
            missing = any(words == vec4(0u));
            collected = ~words;
        }
        // Having given up, it still looks once a turn at what others have read meanwhile.
        patience = max(patience, min(job.tiling.patience, 1u));
        let next = first_missing(missing, own);
        if next == NONE && chunk == own {
            break;
        }
        // The registers must end up holding this workgroup's own chunk.
        chunk = select(next, own, next == NONE);
    }

    let summary = reduce(collected, 1u, WORKGROUP);
    if thread == 0u && own == 0u && job.tiling.keeps_sets != 0u {
        write_table(summaries_at() + index, summary);
    }
    release(summary);
}
