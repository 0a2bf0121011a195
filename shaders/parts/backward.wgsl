// The backward pass. With u the normalized input, dz the gradient before the activation and
// g = dz * scale:
//
//   grad_input = rstd * (g - mean(g) - u * mean(g * u))     grad_residual = dz
//   grad_scale = sum(dz * u)                                grad_bias = sum(dz)
//
// A summary holds the sums of g, g * u, dz and dz * u, so one reduction serves sets and parameters.

const BACKWARD = true;

fn quad_terms(operands: Operands, quad: u32, coefficients: Coefficients, valid: vec4<bool>) -> Terms {
    let slope = activation_slope(before_activation(operands, quad, coefficients));
    return Terms(
        select(vec4(0.0), unpack(operands.gradient, quad) * slope, valid),
        select(vec4(0.0), normalized_input(operands, quad, coefficients.statistics), valid),
        select(vec4(0.0), coefficients.scale, valid),
        valid,
    );
}

fn summarize(terms: Terms) -> Summary {
    let dz = terms.value;
    let g = dz * terms.scale;
    return bitcast<Summary>(vec4(total(g), dot(g, terms.normalized), total(dz), dot(dz, terms.normalized)));
}

fn combine(a: Summary, b: Summary) -> Summary {
    return bitcast<Summary>(bitcast<vec4<f32>>(a) + bitcast<vec4<f32>>(b));
}

fn summaries_at() -> u32 {
    return job.sets.sums_at;
}

fn completed_set(index: u32, summary: Summary) -> SetRecord {
    return SetRecord(stored_set(index).moments, summary);
}

fn quad_results(operands: Operands, quad: u32, coefficients: Coefficients, valid: vec4<bool>) -> array<vec4<f32>, 2> {
    let terms = quad_terms(operands, quad, coefficients, valid);
    let statistics = coefficients.statistics;
    var g = terms.value * terms.scale;
    if !FROZEN {
        g -= statistics.mean_gradient + terms.normalized * statistics.mean_projection;
    }
    return array(select(vec4(0.0), g * statistics.rstd, valid), terms.value);
}
