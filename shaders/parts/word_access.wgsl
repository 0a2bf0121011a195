// Memory access by words, for any strides and for buffers that end inside a unit. Kernels see the
// same units as with vector access.

const LANES_PER_WORD = LANES / 4u;

fn in_piece(element: u32) -> bool {
    return element >= job.piece.lead && element < job.piece.end;
}

fn load_element(port: u32, element: u32) -> u32 {
    if !in_piece(element) {
        return 0u;
    }
    let at = address(port, element);
    let word = read_cell(port, at / LANES_PER_WORD);
    return select(word, (word >> (at % 2u * 16u)) & 0xffffu, TWO_QUADS);
}

fn load(port: u32, unit: u32) -> Unit {
    var value = Unit();
    if has(port) {
        for (var lane = 0u; lane < LANES; lane++) {
            let bits = load_element(port, unit * LANES + lane) << (lane % LANES_PER_WORD * 16u);
            value |= select(Unit(), Unit(bits), quad_from(0u) == vec4(lane / LANES_PER_WORD));
        }
    }
    return value;
}

// The other half of the word may be another invocation's, or no part of the tensor.
fn store_half(port: u32, element: u32, at: u32, bits: u32) {
    if in_piece(element) {
        let shift = at % 2u * 16u;
        write_bits(port, at / 2u, 0xffffu << shift, bits << shift);
    }
}

fn store(port: u32, unit: u32, value: Unit, may_overhang: bool) {
    for (var word = 0u; word < 4u; word++) {
        let first = unit * LANES + word * LANES_PER_WORD;
        let last = first + LANES_PER_WORD - 1u;
        let first_at = address(port, first);
        let last_at = address(port, last);
        let one_word = first_at / LANES_PER_WORD == last_at / LANES_PER_WORD;
        if one_word && in_piece(first) && in_piece(last) {
            write_cell(port, first_at / LANES_PER_WORD, value[word]);
        } else if TWO_QUADS {
            store_half(port, first, first_at, value[word] & 0xffffu);
            store_half(port, last, last_at, value[word] >> 16u);
        }
    }
}
