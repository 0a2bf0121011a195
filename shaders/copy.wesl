// Copies bits, a vector to each invocation. A source that is one number fills the destination.
//
// Devices with few bindings need this to bring small arrays into and out of the scratch. It also
// clears the cooperative kernel's mailbox, and the results for an empty tensor.

import package::cells;
import package::operands::{destination, source};
import package::parts::job::{workgroup_index, Job, Site};
import package::parts::variant::{LANES, WORKGROUP};

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(22) var<storage, read> source_buffer: array<cells::source::Cell>;
@group(0) @binding(23) var<storage, read_write> destination_buffer: array<cells::destination::Cell>;

@compute @workgroup_size(WORKGROUP)
fn copy(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) workgroup: vec3u) {
    let vector = workgroup_index(workgroup) * WORKGROUP + thread;
    if vector < job.length / LANES {
        let site = Site(vector, 0u, 0u, vector * LANES);
        destination::put(site, source::fetch(site));
    }
}
