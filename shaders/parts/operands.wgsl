// The tensors that a pass reads and writes, one unit at a time.

const TWO_QUADS = LANES == 8u;
const LANE_BITS = 128u / LANES;

struct Operands {
    input: Unit,
    residual: Unit,
    gradient: Unit,
}

struct Results {
    first: Unit,
    second: Unit,
}

fn load_operands(unit: u32) -> Operands {
    return Operands(load(INPUT, unit), load(RESIDUAL, unit), load(GRADIENT, unit));
}

// Four units `period` apart, all in flight at once. Those from `stop` on are not read.
fn load_batch(first: u32, period: u32, stop: u32) -> array<Operands, 4> {
    var batch: array<Operands, 4>;
    if first < stop { batch[0] = load_operands(first); }
    if first + period < stop { batch[1] = load_operands(first + period); }
    if first + 2u * period < stop { batch[2] = load_operands(first + 2u * period); }
    if first + 3u * period < stop { batch[3] = load_operands(first + 3u * period); }
    return batch;
}

// `may_overhang` says that the unit may have lanes outside the piece.
fn store_results(unit: u32, values: Results, may_overhang: bool) {
    if has(RESULT) { store(RESULT, unit, values.first, may_overhang); }
    if has(SECOND_RESULT) { store(SECOND_RESULT, unit, values.second, may_overhang); }
}

// The lanes of `unit` that come before element `boundary` from `before`, the others from `after`.
fn splice(unit: u32, boundary: u32, before: Unit, after: Unit) -> Unit {
    let lanes = clamp(i32(boundary) - i32(unit * LANES), 0, i32(LANES));
    let bits = vec4<u32>(clamp(lanes * i32(LANE_BITS) - vec4(0, 32, 64, 96), vec4(0), vec4(32)));
    let mask = select((vec4(1u) << bits) - 1u, vec4(0xffffffffu), bits == vec4(32u));
    return (before & mask) | (after & ~mask);
}

// Where an element lies in a port's binding, in elements. Sums wrap, and the result is in range.
fn address(port: u32, element: u32) -> u32 {
    if !STRIDED {
        return job.ports[port].base + element;
    }
    var at = job.ports[port].base;
    var carry = element;
    for (var index = 0u; index < job.ports[port].rank; index++) {
        let axis = job.ports[port].axes[index];
        carry += axis.start;
        at += (carry % axis.size) * axis.stride;
        carry /= axis.size;
    }
    return at;
}
