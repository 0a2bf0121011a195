// Reads and writes the words of one operand's binding.
//
// The linker makes a copy of this file for each operand, as `package::cells::NAME`, with `this`
// replaced by the name. The binding is an array of cells, each as wide as one access if the buffer
// and the operands that share it allow (`this_whole`). Cells are atomic where two invocations write
// parts of one word.

import package::kernel::this_buffer as buffer;
import package::parts::variant::Bits;

// Words in one access.
override WORDS: u32;

@if(this_atomic) alias Cell = atomic<u32>;
@elif(this_words) alias Cell = u32;
@elif(this_pairs) alias Cell = vec2u;
@else alias Cell = vec4u;

fn read_word(index: u32) -> u32 {
    @if(this_atomic) return atomicLoad(&buffer[index]);
    @elif(this_words) return buffer[index];
    @elif(this_pairs) return buffer[index / 2u][index % 2u];
    @else return buffer[index / 4u][index % 4u];
}

fn write_word(index: u32, word: u32) {
    @if(this_atomic) { atomicStore(&buffer[index], word); }
    @else { buffer[index] = word; }
}

// `index` counts accesses.
fn read(index: u32) -> Bits {
    @if(this_whole && this_pairs) return Bits(buffer[index], 0u, 0u);
    @elif(this_whole) return buffer[index];
    @else {
        var bits: Bits;
        for (var word = 0u; word < WORDS; word++) {
            var at = index * WORDS + word;
            // The buffer may end inside the last vector.
            @if(ragged && this_words) { at = select(at, min(at, arrayLength(&buffer) - 1u), word > 0u); }
            bits[word] = read_word(at);
        }
        return bits;
    }
}

fn write(index: u32, bits: Bits) {
    @if(this_whole && this_pairs) { buffer[index] = bits.xy; }
    @elif(this_whole) { buffer[index] = bits; }
    @else for (var word = 0u; word < WORDS; word++) {
        write_word(index * WORDS + word, bits[word]);
    }
}

// Changes only the bits in `mask`. Unless cells are atomic, no other invocation may write the rest.
fn write_masked(index: u32, bits: Bits, mask: Bits) {
    let old = read(index);
    let changes = (old ^ bits) & mask;
    @if(this_whole) write(index, old ^ changes);
    @else for (var word = 0u; word < WORDS; word++) {
        if mask[word] != 0u {
            @if(this_atomic) atomicXor(&buffer[index * WORDS + word], changes[word]);
            @else write_word(index * WORDS + word, old[word] ^ changes[word]);
        }
    }
}

// Adds 1 to an atomic word, and returns what it held.
fn count_up(index: u32) -> u32 {
    return atomicAdd(&buffer[index], 1u);
}
