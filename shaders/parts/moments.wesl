// Mean and variance in a form that stays accurate however large the mean is beside the spread.
//
// The mean is `pivot + offset` and is never rounded to one number. The pivot is near the mean, so
// subtracting it from an element is exact or nearly so.

import super::float::{difference, magnitude_bits, SMALLEST_NORMAL_BITS};
import super::variant::{Bits, Records};

// One for each lane of a quad.
struct Moments {
    count: vec4u,
    pivot: vec4f,
    offset: vec4f,
    // The sum of squared distances from the mean.
    m2: vec4f,
}

// In memory, the four fields of a lane are one record.
fn transposed(rows: Records) -> Records {
    return Records(
        Bits(rows[0].x, rows[1].x, rows[2].x, rows[3].x),
        Bits(rows[0].y, rows[1].y, rows[2].y, rows[3].y),
        Bits(rows[0].z, rows[1].z, rows[2].z, rows[3].z),
        Bits(rows[0].w, rows[1].w, rows[2].w, rows[3].w),
    );
}

fn from_records(records: Records) -> Moments {
    let fields = transposed(records);
    return Moments(fields[0], bitcast<vec4f>(fields[1]), bitcast<vec4f>(fields[2]), bitcast<vec4f>(fields[3]));
}

fn to_records(moments: Moments) -> Records {
    return transposed(Records(moments.count, bitcast<Bits>(moments.pivot), bitcast<Bits>(moments.offset), bitcast<Bits>(moments.m2)));
}

// Only a constant set has no spread at all, even where the squares underflow.
fn at_least_normal(m2: vec4f, varies: vec4<bool>) -> vec4f {
    let is_lost = varies & (magnitude_bits(m2) < vec4(SMALLEST_NORMAL_BITS));
    return select(m2, vec4(bitcast<f32>(SMALLEST_NORMAL_BITS)), is_lost);
}

// Chan's update. Of the two pivots it keeps the one nearer the new mean.
fn combine(a: Moments, b: Moments) -> Moments {
    let count = a.count + b.count;
    let gap = difference(b.pivot, a.pivot) + (b.offset - a.offset);
    let delta = select(vec4(0.0), gap, min(a.count, b.count) != vec4(0u));
    let share = delta / vec4f(max(count, vec4(1u)));
    let from_a = a.offset + share * vec4f(b.count);
    let from_b = b.offset - share * vec4f(a.count);
    let keeps_b = (b.count != vec4(0u)) & ((a.count == vec4(0u)) | (abs(from_b) < abs(from_a)));
    let m2 = a.m2 + b.m2 + (share * vec4f(a.count)) * (delta * vec4f(b.count));
    return Moments(count, select(a.pivot, b.pivot, keeps_b), select(from_a, from_b, keeps_b), at_least_normal(m2, delta != vec4(0.0)));
}
