// Invocations trade values through workgroup memory.

struct Invocation {
    @builtin(local_invocation_index) index: u32,
}

// Sets `thread` and returns the workgroup's number.
fn begin(invocation: Invocation, place: GridPlace) -> u32 {
    thread = invocation.index;
    return workgroup_index(place);
}

fn exchange(value: vec4<u32>, distance: u32) -> vec4<u32> {
    return relay(value, true, thread, thread ^ distance);
}
