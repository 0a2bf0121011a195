// Integer division.

fn divide_up(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

struct Division {
    quotient: u32,
    rest: u32,
}

// For a divisor that is known only at run time. The quotient is below 2^31.
//
// Few devices divide integers in hardware, and a CPU does so one lane at a time. Two estimates in
// floating point, each a little low, leave at most one step to take.
fn divide(a: u32, b: u32) -> Division {
    let reciprocal = 0.999999 / f32(b);
    let coarse = u32(i32(f32(a) * reciprocal));
    let fine = coarse + u32(i32(f32(a - coarse * b) * reciprocal));
    let rest = a - fine * b;
    return Division(fine + u32(rest >= b), min(rest, rest - b));
}
