// Copies up to three small arrays into the table, widening 16-bit floats, so that the kernels that
// touch the tensor need one binding for all of them.

const WORDS = 0u;
const F16 = 1u;
const BF16 = 2u;

fn gather_entry(port: u32, entry: u32) {
    let transfer = job.transfers[port];
    if entry * 4u >= transfer.count {
        return;
    }
    let index = job.ports[port].base + min(quad_from(entry * 4u), vec4(transfer.count - 1u));
    let at = select(index / 2u, index, transfer.format == WORDS);
    var words = vec4(read_cell(port, at.x), read_cell(port, at.y), read_cell(port, at.z), read_cell(port, at.w));
    if transfer.format != WORDS {
        let halves = (words >> (index % 2u * 16u)) & vec4(0xffffu);
        let pairs = halves.xz | (halves.yw << vec2(16u));
        words = bitcast<vec4<u32>>(select(widen_bf16(pairs), widen_f16(pairs), transfer.format == F16));
    }
    write_table(transfer.at + entry, words);
}

@compute @workgroup_size(WORKGROUP)
fn gather(@builtin(local_invocation_index) thread: u32, place: GridPlace) {
    let entry = workgroup_index(place) * WORKGROUP + thread;
    gather_entry(0u, entry);
    gather_entry(1u, entry);
    gather_entry(2u, entry);
}
