// Finds one operand's elements, and converts them to and from f32.
//
// The linker makes a copy of this file for each operand, as `package::operands::NAME`, with `this`
// replaced by the name. Every operand has its own format and strides. Across the lanes of a vector
// it is one of these, from the cheapest:
//
//   this_scalar       one number for the whole tensor
//   this_splat        one element for all lanes
//   this_dense        a tensor with no gaps, which needs only the vector's number
//   this_contiguous   neighbouring elements, aligned
//   (none of them)    an element for each lane, found one by one

import package::cells::this as cells;
import package::kernel::job;
import package::parts::integer::divide;
import package::parts::job::{Site, COLUMN, VECTOR};
import package::parts::variant::{Bits, Mask, Records, Vector, LANES, QUADS, QUAD_LANES};
@if(this_f32) import package::formats::single as format;
@if(this_f16) import package::formats::float16 as format;
@if(this_bf16) import package::formats::bfloat16 as format;
@if(this_u8) import package::formats::bytes as format;

// Which of `job.terms` applies to which coordinate, and which of its operations are needed.
struct TermUse {
    index: u32,
    coordinate: u32,
    divides: bool,
    wraps: bool,
    scales: bool,
}

override NUMBER: u32;
override TERMS: u32;
override TERM_USES: array<TermUse, TERMS>;

fn base() -> u32 {
    @if(this_starts_at_zero) return 0u;
    @else return job.bases[NUMBER / 4u][NUMBER % 4u];
}

// Where an element lies in the binding. Sums wrap, and the result is in range.
fn address(site: Site) -> u32 {
    var at = base();
    for (var index = 0u; index < TERMS; index++) {
        const needs = TERM_USES[index];
        let term = job.terms[needs.index];
        var steps = site[needs.coordinate];
        if needs.divides { steps = divide(steps + term.start, term.divisor).quotient; }
        if needs.wraps { steps = divide(steps + term.first, term.size).rest; }
        if needs.scales { steps *= term.stride; }
        at += steps;
    }
    return at;
}

fn addresses(site: Site, quad: u32) -> vec4u {
    @if(this_splat) return vec4(address(site));
    @else {
        var all: vec4u;
        for (var lane = 0u; lane < QUAD_LANES; lane++) {
            var column = site[COLUMN] + quad * 4u + lane;
            @if(ragged) { column = min(column, job.length - 1u); }
            all[lane] = address(Site(site.xyz, column));
        }
        return all;
    }
}

fn vector_index(site: Site) -> u32 {
    @if(this_dense) return base() + site[VECTOR];
    @else return address(site) / LANES;
}

const ELEMENT_BITS = 32u / format::LANES_PER_WORD;

// An element's bits, as the first lane.
fn element_bits(at: u32) -> Bits {
    return Bits(cells::read_word(at / format::LANES_PER_WORD) >> (at % format::LANES_PER_WORD * ELEMENT_BITS), 0u, 0u, 0u);
}

fn element(at: u32) -> f32 {
    return format::widen(element_bits(at), 0u).x;
}

// A tensor's element in one lane of a vector.
fn element_in(site: Site, lane: u32) -> f32 {
    return element(vector_index(site) * LANES + lane);
}

// Small arrays are read a quad at a time.
fn load(site: Site, quad: u32) -> vec4f {
    @if(this_scalar) return vec4(bitcast<f32>(base()));
    @elif(this_splat) return vec4(element(address(site)));
    @elif(this_contiguous) return format::widen(cells::read(address(site) / QUAD_LANES + quad), 0u);
    @else {
        let all = addresses(site, quad);
        var values: vec4f;
        for (var lane = 0u; lane < QUAD_LANES; lane++) {
            values[lane] = element(all[lane]);
        }
        return values;
    }
}

fn load_words(site: Site, quad: u32) -> vec4u {
    let all = addresses(site, quad);
    var words = vec4(cells::read_word(all.x));
    @if(!this_splat) for (var lane = 0u; lane < QUAD_LANES; lane++) {
        words[lane] = cells::read_word(all[lane]);
    }
    return words;
}

fn load_records(site: Site, quad: u32) -> Records {
    let all = addresses(site, quad);
    @if(this_splat) {
        let record = cells::read(all.x);
        return Records(record, record, record, record);
    }
    @else {
        var records: Records;
        for (var lane = 0u; lane < QUAD_LANES; lane++) {
            records[lane] = cells::read(all[lane]);
        }
        return records;
    }
}

// Writes the access that starts `index` elements into the operand.
fn write_at(index: u32, elements: u32, bits: Bits) {
    cells::write((base() + index) / elements, bits);
}

// Tensors are read a vector at a time, and stay packed until they are used.
fn fetch(site: Site) -> Bits {
    @if(this_scalar) return Bits(base());
    @elif(this_parts_words) return element_bits(vector_index(site) * LANES);
    @else return cells::read(vector_index(site));
}

fn widen(bits: Bits, quad: u32) -> vec4f {
    return format::widen(bits, quad);
}

// One lane of a vector's bits, by itself.
fn lane_of(bits: Bits, lane: u32) -> u32 {
    return extractBits(bits[lane / format::LANES_PER_WORD], lane % format::LANES_PER_WORD * ELEMENT_BITS, ELEMENT_BITS);
}

// Writes `count` elements that lie within one word.
fn put_elements(at: u32, count: u32, bits: Bits) {
    @if(this_f32) cells::write_word(at, bits.x);
    @else {
        let shift = at % format::LANES_PER_WORD * ELEMENT_BITS;
        cells::write_masked(at / format::LANES_PER_WORD, bits << Bits(shift), Bits(((1u << (count * ELEMENT_BITS)) - 1u) << shift));
    }
}

fn put(site: Site, bits: Bits) {
    @if(this_parts_words) put_elements(vector_index(site) * LANES, LANES, bits);
    @else cells::write(vector_index(site), bits);
}

fn narrow(values: Vector) -> Bits {
    return format::narrow(values);
}

fn store(site: Site, values: Vector) {
    put(site, narrow(values));
}

fn store_lanes(site: Site, values: Vector, lanes: Mask) {
    cells::write_masked(vector_index(site), format::narrow(values), format::lane_bits(lanes));
}

// Overflow and NaN make a 16-bit `store` several times as dear. So the usual path narrows without regard to
// them, keeps track of the extent of a whole batch, and stores it only if that `is_usual`.
fn narrow_usual(values: Vector) -> Bits {
    @if(this_f32 || this_u8) return format::narrow(values);
    @else return format::narrow_usual(values);
}

fn extent(so_far: u32, values: Vector) -> u32 {
    var all = so_far;
    @if(!this_f32 && !this_u8) for (var quad = 0u; quad < QUADS; quad++) {
        all = format::extent(all, values[quad]);
    }
    return all;
}

fn is_usual(extent: u32) -> bool {
    @if(this_f32 || this_u8) return true;
    @else return format::is_usual(extent);
}
