// Moves batch norm's running statistics towards the batch's, a channel to each invocation.
// With `unbiased`, the batch's variance is divided by `count - 1`.

import package::cells;
import package::operands::{running_mean, running_variance, statistics};
import package::parts::float::nan;
import package::parts::job::{workgroup_index, Job, Site};
import package::parts::moments::from_records;
import package::parts::variant::{Vector, WORKGROUP};

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(12) var<storage, read> statistics_buffer: array<cells::statistics::Cell>;
@group(0) @binding(19) var<storage, read_write> running_mean_buffer: array<cells::running_mean::Cell>;
@group(0) @binding(20) var<storage, read_write> running_variance_buffer: array<cells::running_variance::Cell>;

fn blend(old: vec4f, batch: vec4f) -> vec4f {
    return (1.0 - job.momentum) * old + job.momentum * batch;
}

@compute @workgroup_size(WORKGROUP)
fn update_running(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) workgroup: vec3u) {
    let channel = workgroup_index(workgroup) * WORKGROUP + thread;
    if channel >= job.length {
        return;
    }
    let site = Site(channel, 0u, 0u, channel);
    let moments = from_records(statistics::load_records(site, 0u));
    if moments.count.x >= 2u {
        @if(unbiased) let degrees = moments.count - 1u;
        @else let degrees = moments.count;
        running_mean::store(site, Vector(blend(running_mean::load(site, 0u), moments.pivot + moments.offset)));
        // The host cannot refuse a negative variance in a buffer.
        let old = running_variance::load(site, 0u);
        running_variance::store(site, Vector(select(blend(old, moments.m2 / vec4f(degrees)), nan(), old < vec4(0.0))));
    }
}
