// Stands in for `operand.wesl` for each tensor of a kernel with `pixels`, whose vectors are the pixels of
// an image. The lanes are its colours, and the last lane of the quad carries its alpha.
//
// The linker makes a copy of this file for each such tensor, as it does of that one. The tensor is:
//
//   this_texture       a texture, or with `this_layered` one layer of an array of them
//   this_pixel         in a buffer, with four channels side by side, which are one access
//   this_channels      in a buffer, with any strides, and reached a channel at a time
//   this_interleaved   the same, but a bundle of pixels is written as whole words, with channels last
//   this_planar        the same with a plane for each channel
//
// `this_alpha`, `this_unorm`, `this_srgb` and `this_reversed` (BGRA) tell the rest of its format.

import package::cells::this as cells;
import package::elements::this as elements;
import package::formats::{bytes, srgb};
import package::kernel::{job, this_image as image};
import package::parts::float::{is_nan, magnitude_bits};
import package::parts::integer::divide;
import package::parts::job::{Site, VECTOR};
import package::parts::variant::{Bits, Vector, BUNDLE, QUAD_LANES, STORED_SLOTS};

override LAYER: u32;

// The terms of the address take the channel from the coordinate after the pixel's.
fn address(site: Site, channel: u32) -> u32 {
    return elements::address(Site(site[VECTOR], channel, 0u, 0u));
}

fn texel(site: Site) -> vec2u {
    let at = divide(address(site, 0u), job.columns);
    return vec2(at.rest, at.quotient);
}

fn fetch(site: Site) -> Bits {
    @if(this_layered) return bitcast<Bits>(textureLoad(image, texel(site), LAYER, 0));
    @elif(this_texture) return bitcast<Bits>(textureLoad(image, texel(site), 0));
    @elif(this_pixel) return cells::read(address(site, 0u));
    @else {
        var bits: Bits;
        for (var lane = 0u; lane < QUAD_LANES; lane++) {
            bits[lane] = elements::element_bits(address(site, lane)).x;
        }
        return bits;
    }
}

fn widen(bits: Bits, quad: u32) -> vec4f {
    var values = bitcast<vec4f>(bits);
    @if(this_pixel) { values = elements::widen(bits, 0u); }
    @elif(!this_texture) for (var lane = 0u; lane < QUAD_LANES; lane++) {
        values[lane] = elements::widen(Bits(bits[lane]), 0u).x;
    }
    @if(this_srgb) { values = vec4(srgb::refined(values.rgb), values.a); }
    @if(this_unorm && !this_texture) { values *= 1.0 / 255.0; }
    @if(this_reversed) { values = values.bgra; }
    return values;
}

fn alpha(bits: Bits) -> f32 {
    @if(this_alpha) return widen(bits, 0u).a;
    @else return 1.0;
}

fn is_visible(bits: Bits) -> bool {
    return magnitude_bits(vec4(alpha(bits))).x != 0u;
}

fn encoded(given: Vector) -> Vector {
    var values = given[0];
    @if(this_reversed) { values = values.bgra; }
    @if(this_srgb) { values = select(vec4(srgb::encode(saturate(values.rgb)), values.a), vec4(0.0), is_nan(values)); }
    @if(this_unorm) { values *= 255.0; }
    // A device may round a texel to either neighbour.
    @if(this_unorm && this_texture) { values = bytes::saturated(values) * (1.0 / 255.0); }
    return Vector(values);
}

fn narrow_usual(values: Vector) -> Bits {
    @if(this_texture) return bitcast<Bits>(encoded(values)[0]);
    @else return elements::narrow_usual(encoded(values));
}

fn extent(so_far: u32, values: Vector) -> u32 {
    @if(this_texture) return so_far;
    @else return elements::extent(so_far, values);
}

fn is_usual(extent: u32) -> bool {
    @if(this_texture) return true;
    @else return elements::is_usual(extent);
}

fn put(site: Site, bits: Bits) {
    @if(this_texture) textureStore(image, texel(site), bitcast<vec4f>(bits));
    @elif(this_pixel) cells::write(address(site, 0u), bits);
    @else for (var lane = 0u; lane < QUAD_LANES; lane++) {
        elements::put_elements(address(site, lane), 1u, Bits(elements::lane_of(bits, lane)));
    }
}

fn store(site: Site, values: Vector) {
    @if(this_texture) put(site, narrow_usual(values));
    @else put(site, elements::narrow(encoded(values)));
}

// A bundle has as many pixels as a word has elements, and so fills a word for each channel.
fn put_bundles(sites: array<Site, STORED_SLOTS>, all: array<Bits, STORED_SLOTS>) {
    for (var first = 0u; first < STORED_SLOTS; first++) {
        if first % BUNDLE == 0u {
            for (var index = 0u; index < QUAD_LANES; index++) {
                var word = 0u;
                for (var place = 0u; place < BUNDLE; place++) {
                    @if(this_planar) const from_bundle = vec2(place, index);
                    @else const from_bundle = vec2((index * BUNDLE + place) / QUAD_LANES, (index * BUNDLE + place) % QUAD_LANES);
                    word |= elements::lane_of(all[first / BUNDLE * BUNDLE + from_bundle.x], from_bundle.y) << (place * 32u / BUNDLE);
                }
                @if(this_planar) cells::write_word(address(sites[first], index) / BUNDLE, word);
                @else cells::write_word(address(sites[first], 0u) / BUNDLE + index, word);
            }
        }
    }
}
