// The part of the formula that the forward and backward passes share.

// What four elements add to a reduction.
struct Terms {
    // Forward: the input. Backward: the gradient before the activation.
    value: vec4<f32>,
    normalized: vec4<f32>,
    scale: vec4<f32>,
    valid: vec4<bool>,
}

// Subtracting before scaling keeps a constant plane exactly zero.
fn normalized_input(operands: Operands, quad: u32, statistics: Statistics) -> vec4<f32> {
    return pinned(unpack(operands.input, quad) - statistics.pivot) * statistics.rstd + statistics.shift;
}

fn before_activation(operands: Operands, quad: u32, coefficients: Coefficients) -> vec4<f32> {
    let z = normalized_input(operands, quad, coefficients.statistics) * coefficients.scale + coefficients.bias;
    return select(z, z + unpack(operands.residual, quad), has(RESIDUAL));
}

fn unit_results(unit: u32, operands: Operands, coefficients: UnitCoefficients) -> Results {
    let low = quad_results(operands, 0u, coefficients[0], is_valid(unit * LANES, coefficients[0]));
    var high = low;
    if TWO_QUADS {
        high = quad_results(operands, 1u, coefficients[1], is_valid(unit * LANES + 4u, coefficients[1]));
    }
    return Results(pack(low[0], high[0]), pack(low[1], high[1]));
}

// The terms of one quad. With `masked`, only valid elements in `bounds.x..bounds.y` count.
fn terms_within(unit: u32, quad: u32, operands: Operands, coefficients: Coefficients, bounds: vec2<u32>, masked: bool) -> Terms {
    let first = unit * LANES + quad * 4u;
    let inside = (quad_from(first) - bounds.x) < vec4(bounds.y - bounds.x);
    return quad_terms(operands, quad, coefficients, select(vec4(true), inside & is_valid(first, coefficients), masked));
}
