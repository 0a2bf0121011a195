// Reductions across the invocations of a workgroup. All of them must make each call.
//
// The order of merges does not depend on how values travel, so subgroups change no bit.

// This invocation's number in its workgroup.
var<private> thread: u32;

// Two halves, used in turn, so that a relay needs one barrier.
var<workgroup> relayed: array<vec4<u32>, 2u * WORKGROUP>;
var<private> relay_half: u32;

// Those with `posts` leave `value` in slot `to`. Everyone then reads slot `source`.
fn relay(value: vec4<u32>, posts: bool, to: u32, source: u32) -> vec4<u32> {
    relay_half ^= WORKGROUP;
    if posts {
        relayed[relay_half + to] = value;
    }
    workgroupBarrier();
    return relayed[relay_half + source];
}

// A butterfly over the invocations whose numbers differ only in the bits `first..end`, given as
// powers of two. Each of them gets the same result.
fn reduce(own: Summary, first: u32, end: u32) -> Summary {
    var summary = own;
    for (var distance = first; distance < end; distance *= 2u) {
        let other = exchange(summary, distance);
        let upper = (thread & distance) != 0u;
        summary = combine(select(summary, other, upper), select(other, summary, upper));
    }
    return summary;
}
