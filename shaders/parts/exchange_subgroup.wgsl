// Invocations trade values by shuffles within a subgroup, and through workgroup memory beyond it.

struct Invocation {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) subgroup_size: u32,
    @builtin(num_subgroups) subgroups: u32,
}

var<private> shuffle_reach: u32;

// Nothing ties subgroups to `local_invocation_index`, so invocations are numbered by subgroup.
// That needs every subgroup to be full. Where one is not, nothing is shuffled.
fn begin(invocation: Invocation, place: GridPlace) -> u32 {
    let all_full = invocation.subgroups * invocation.subgroup_size == WORKGROUP;
    thread = select(invocation.index, invocation.subgroup * invocation.subgroup_size + invocation.lane, all_full);
    shuffle_reach = select(0u, invocation.subgroup_size, all_full);
    return workgroup_index(place);
}

fn exchange(value: vec4<u32>, distance: u32) -> vec4<u32> {
    if distance < shuffle_reach {
        return subgroupShuffleXor(value, distance);
    }
    return relay(value, true, thread, thread ^ distance);
}
