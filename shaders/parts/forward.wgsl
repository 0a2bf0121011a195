// The forward pass: reduce the input to moments, then
// y = activation((x - mean) * rstd * scale + bias + residual).

const BACKWARD = false;

fn quad_terms(operands: Operands, quad: u32, coefficients: Coefficients, valid: vec4<bool>) -> Terms {
    return Terms(unpack(operands.input, quad), vec4(0.0), vec4(0.0), valid);
}

fn summarize(terms: Terms) -> Summary {
    return summary_from(moments_of(terms.value, terms.valid));
}

fn combine(a: Summary, b: Summary) -> Summary {
    return summary_from(merge_moments(moments_from(a), moments_from(b)));
}

// Where this pass keeps the summary of a set.
fn summaries_at() -> u32 {
    return job.sets.moments_at;
}

// The record of a set whose summary was just computed.
fn completed_set(index: u32, summary: Summary) -> SetRecord {
    return SetRecord(summary, Summary());
}

fn quad_results(operands: Operands, quad: u32, coefficients: Coefficients, valid: vec4<bool>) -> array<vec4<f32>, 2> {
    let y = activate(before_activation(operands, quad, coefficients));
    return array(select(vec4(0.0), y, valid), vec4(0.0));
}
