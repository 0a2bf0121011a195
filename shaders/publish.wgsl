// Writes up to two small results from the table to the caller's buffers.

const ZEROS = 0u;
const WORDS = 1u;
const BIAS_GRADIENT = 2u;
const SCALE_GRADIENT = 3u;
const RUNNING_MEAN = 4u;
const RUNNING_UNBIASED_VARIANCE = 5u;
const RUNNING_BIASED_VARIANCE = 6u;

fn published(transfer: Transfer, index: u32, old: u32) -> u32 {
    switch transfer.format {
        case ZEROS: { return 0u; }
        case WORDS: { return table[transfer.at + index / 4u][index % 4u]; }
        case BIAS_GRADIENT: { return table[transfer.at + index].z; }
        case SCALE_GRADIENT: { return table[transfer.at + index].w; }
        default: {}
    }
    let moments = moments_from(table[transfer.at + index]);
    if moments.count < 2u {
        return old;
    }
    let degrees = moments.count - u32(transfer.format == RUNNING_UNBIASED_VARIANCE);
    let value = select(moments.m2 / f32(degrees), moments.pivot + moments.offset, transfer.format == RUNNING_MEAN);
    return bitcast<u32>((1.0 - transfer.factor) * bitcast<f32>(old) + transfer.factor * value);
}

fn publish_word(port: u32, index: u32) {
    if index < job.transfers[port].count {
        let at = job.ports[port].base + index;
        write_cell(port, at, published(job.transfers[port], index, read_cell(port, at)));
    }
}

@compute @workgroup_size(WORKGROUP)
fn publish(@builtin(local_invocation_index) thread: u32, place: GridPlace) {
    let index = workgroup_index(place) * WORKGROUP + thread;
    publish_word(RESULT, index);
    publish_word(SECOND_RESULT, index);
}
