// What the backward pass sums over a set. `backward.wesl` has the symbols.

import super::moments::transposed;
import super::variant::{Bits, Records};

// One for each lane of a quad.
struct GradientSums {
    count: vec4u,
    // The sums of g, and of g * u.
    gradient: vec4f,
    projection: vec4f,
}

fn from_records(records: Records) -> GradientSums {
    let fields = transposed(records);
    return GradientSums(fields[0], bitcast<vec4f>(fields[1]), bitcast<vec4f>(fields[2]));
}

fn to_records(sums: GradientSums) -> Records {
    return transposed(Records(sums.count, bitcast<Bits>(sums.gradient), bitcast<Bits>(sums.projection), Bits()));
}

fn combine(a: GradientSums, b: GradientSums) -> GradientSums {
    return GradientSums(a.count + b.count, a.gradient + b.gradient, a.projection + b.projection);
}
