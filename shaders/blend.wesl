// Joins new moments to running ones, a set to each invocation. They are merged, or with `smooths` the
// mean and the variance each move towards the new ones by `job.momentum`.

import package::cells;
import package::operands::{partials, statistics};
import package::parts::float::{difference, magnitude_bits, nan, INFINITY_BITS};
import package::parts::job::{workgroup_index, Job, Site};
import package::parts::moments::{combine, from_records, to_records, Moments};
import package::parts::variant::WORKGROUP;

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(16) var<storage, read> partials_buffer: array<cells::partials::Cell>;
@group(0) @binding(12) var<storage, read_write> statistics_buffer: array<cells::statistics::Cell>;

fn is_usable(moments: Moments) -> bool {
    let sizes = max(max(magnitude_bits(moments.pivot), magnitude_bits(moments.offset)), magnitude_bits(moments.m2));
    return moments.count.x > 0u && sizes.x < INFINITY_BITS;
}

// One frame that is empty or has a NaN must not spoil those that follow.
fn smoothed(old: Moments, latest: Moments) -> Moments {
    if !is_usable(old) {
        return latest;
    }
    if !is_usable(latest) {
        return old;
    }
    let kept = 1.0 - job.momentum;
    let gap = difference(old.pivot, latest.pivot) + (old.offset - latest.offset);
    let old_m2 = old.m2 * (vec4f(latest.count) / vec4f(old.count));
    return Moments(latest.count, latest.pivot, latest.offset + kept * gap, kept * old_m2 + job.momentum * latest.m2);
}

fn merged(old: Moments, latest: Moments) -> Moments {
    var both = combine(old, latest);
    let overflows = both.count < old.count;
    both.m2 = select(both.m2, nan(), overflows);
    both.count = select(both.count, vec4(0xffffffffu), overflows);
    return both;
}

@compute @workgroup_size(WORKGROUP)
fn blend(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) workgroup: vec3u) {
    let index = workgroup_index(workgroup) * WORKGROUP + thread;
    if index < job.length {
        let site = Site(index, 0u, 0u, index);
        let old = from_records(statistics::load_records(site, 0u));
        let latest = from_records(partials::load_records(site, 0u));
        @if(smooths) statistics::put(site, to_records(smoothed(old, latest))[0]);
        @else statistics::put(site, to_records(merged(old, latest))[0]);
    }
}
