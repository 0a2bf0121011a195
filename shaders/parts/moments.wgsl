// Mean and variance as a monoid that stays accurate however large the mean is beside the spread.
//
// The mean is `pivot + offset` and is never rounded to one number. The pivot is always an element
// of the data, so subtracting it is exact or nearly so.

struct Moments {
    count: u32,
    pivot: f32,
    offset: f32,
    // The sum of squared distances from the mean.
    m2: f32,
}

fn moments_from(summary: Summary) -> Moments {
    let floats = bitcast<vec4<f32>>(summary);
    return Moments(summary.x, floats.y, floats.z, floats.w);
}

fn summary_from(moments: Moments) -> Summary {
    return Summary(moments.count, bitcast<vec3<u32>>(vec3(moments.pivot, moments.offset, moments.m2)));
}

fn moments_of(values: vec4<f32>, valid: vec4<bool>) -> Moments {
    let counts = vec4<u32>(valid);
    let count = counts.x + counts.y + counts.z + counts.w;
    let x = select(vec4(0.0), values, valid);
    if !CENTRED {
        return Moments(count, 0.0, 0.0, dot(x, x));
    }
    let pivot = select(select(select(x.w, x.z, valid.z), x.y, valid.y), x.x, valid.x);
    let shifted = select(vec4(0.0), pinned(values - pivot), valid);
    let offset = total(shifted) / f32(max(count, 1u));
    let centred = select(vec4(0.0), shifted - offset, valid);
    return Moments(count, pivot, offset, dot(centred, centred));
}

// Chan's update. Of the two pivots it keeps the one nearer the new mean, so that an outlier does
// not stay the pivot.
fn merge_moments(a: Moments, b: Moments) -> Moments {
    let count = a.count + b.count;
    if !CENTRED {
        return Moments(count, 0.0, 0.0, a.m2 + b.m2);
    }
    let gap = pinned(vec4(b.pivot - a.pivot)).x + (b.offset - a.offset);
    let delta = select(0.0, gap, min(a.count, b.count) != 0u);
    let share = delta / f32(max(count, 1u));
    let from_a = a.offset + share * f32(b.count);
    let from_b = b.offset - share * f32(a.count);
    let keeps_b = (a.count == 0u) | ((b.count != 0u) & (abs(from_b) < abs(from_a)));
    let m2 = a.m2 + b.m2 + (share * f32(a.count)) * (delta * f32(b.count));
    return Moments(count, select(a.pivot, b.pivot, keeps_b), select(from_a, from_b, keeps_b), m2);
}
