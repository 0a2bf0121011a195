// Finds the statistics and parameters of an element in the table.

struct Site {
    sample: u32,
    outer: u32,
    channel: u32,
    inner: u32,
}

struct SetRecord {
    moments: Summary,
    sums: Summary,
}

// The statistics of four elements. The normalized value is `(x - pivot) * rstd + shift`.
struct Statistics {
    pivot: vec4<f32>,
    rstd: vec4<f32>,
    shift: vec4<f32>,
    // Backward: the means of the scaled gradient, and of that times the normalized value.
    mean_gradient: vec4<f32>,
    mean_projection: vec4<f32>,
}

struct Coefficients {
    statistics: Statistics,
    scale: vec4<f32>,
    bias: vec4<f32>,
    // Elements from this number on are padding.
    valid_end: vec4<u32>,
}

// One for each quad of a unit.
alias UnitCoefficients = array<Coefficients, 2>;

fn sample_length() -> u32 {
    return job.piece.outer * job.piece.channels * job.piece.inner;
}

fn locate(element: u32) -> Site {
    let shifted = element + job.piece.shift;
    let line = shifted / job.piece.inner;
    let row = line / job.piece.channels;
    let sample = row / job.piece.outer;
    return Site(
        sample - job.piece.shift_samples,
        row - sample * job.piece.outer,
        line - row * job.piece.channels,
        shifted - line * job.piece.inner,
    );
}

fn next_site(site: Site) -> Site {
    let line_ends = site.inner + 1u == job.piece.inner;
    let row_ends = line_ends & (site.channel + 1u == job.piece.channels);
    let sample_ends = row_ends & (site.outer + 1u == job.piece.outer);
    return Site(
        site.sample + u32(sample_ends),
        select(site.outer + u32(row_ends), 0u, sample_ends),
        select(site.channel + u32(line_ends), 0u, row_ends),
        select(site.inner + 1u, 0u, line_ends),
    );
}

fn set_of(site: Site) -> u32 {
    let group = site.channel / job.sets.group;
    return site.sample * job.sets.per_sample + site.outer * job.sets.per_row + group;
}

// Lanes outside the piece look up entries that do not exist, and their results are dropped.
fn table_entry(index: u32) -> vec4<u32> {
    return table[min(index, arrayLength(&table) - 1u)];
}

fn table_word(index: u32) -> u32 {
    return table[min(index / 4u, arrayLength(&table) - 1u)][index % 4u];
}

fn stored_set(index: u32) -> SetRecord {
    if FROZEN {
        let mean = table_word(job.sets.mean_at + index);
        return SetRecord(Summary(1u, mean, 0u, table_word(job.sets.var_at + index)), Summary());
    }
    return SetRecord(table_entry(job.sets.moments_at + index), table_entry(job.sets.sums_at + index));
}

fn across(a: Summary, b: Summary, c: Summary, d: Summary, field: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(vec4(a[field], b[field], c[field], d[field]));
}

fn statistics_of(a: SetRecord, b: SetRecord, c: SetRecord, d: SetRecord) -> Statistics {
    let count = vec4(a.moments.x, b.moments.x, c.moments.x, d.moments.x);
    let share = 1.0 / vec4<f32>(max(count, vec4(1u)));
    let variance = across(a.moments, b.moments, c.moments, d.moments, 3u) * share + job.eps;
    // Infinite, NaN and negative values all compare high. Neither an overflow nor a record that was
    // never written may give a plausible result.
    let usable = (bitcast<vec4<u32>>(variance) < vec4(INFINITY_BITS)) & (count != vec4(0u));
    let rstd = select(vec4(nan()), inverseSqrt(variance), usable);
    let offset = across(a.moments, b.moments, c.moments, d.moments, 2u);
    return Statistics(
        select(vec4(0.0), across(a.moments, b.moments, c.moments, d.moments, 1u), CENTRED),
        rstd,
        select(vec4(0.0), -offset * rstd, CENTRED && !FROZEN),
        select(vec4(0.0), across(a.sums, b.sums, c.sums, d.sums, 0u) * share, CENTRED),
        across(a.sums, b.sums, c.sums, d.sums, 1u) * share,
    );
}

fn statistics_of_one(record: SetRecord) -> Statistics {
    return statistics_of(record, record, record, record);
}

// `packed` promises four consecutive, aligned entries, which one load fetches.
fn parameter(which: Parameter, is_array: bool, sample: vec4<u32>, channel: vec4<u32>, packed: bool) -> vec4<f32> {
    if !is_array {
        return vec4(which.value);
    }
    let at = which.at + sample * which.per_sample + channel;
    if packed {
        return bitcast<vec4<f32>>(table_entry(at.x / 4u));
    }
    return bitcast<vec4<f32>>(vec4(table_word(at.x), table_word(at.y), table_word(at.z), table_word(at.w)));
}

fn coefficients_of(statistics: Statistics, sample: vec4<u32>, channel: vec4<u32>, packed: bool, valid_end: vec4<u32>) -> Coefficients {
    return Coefficients(
        statistics,
        parameter(job.scale, SCALE_ARRAY, sample, channel, packed),
        parameter(job.bias, BIAS_ARRAY, sample, channel, packed),
        valid_end,
    );
}

// How many of the piece's positions in a sample are not padding.
fn valid_positions(sample: u32) -> u32 {
    if !LENGTHS {
        return 0u;
    }
    let length = min(table_word(job.lengths.at + sample), 0xffffffffu / job.lengths.positions);
    let before = job.lengths.first_position;
    let in_piece = select(job.piece.inner, job.piece.outer, job.lengths.along_outer != 0u);
    return min(max(length * job.lengths.positions, before) - before, in_piece);
}

fn valid_end_at(site: Site) -> u32 {
    let start = job.piece.lead + site.sample * sample_length();
    if job.lengths.along_outer != 0u {
        return start + valid_positions(site.sample) * job.piece.channels;
    }
    return start + site.channel * job.piece.inner + valid_positions(site.sample);
}

fn is_valid(first: u32, coefficients: Coefficients) -> vec4<bool> {
    return select(vec4(true), quad_from(first) < coefficients.valid_end, LENGTHS);
}

const OWN_SAMPLE = 0xffffffffu;

fn within(site: Site, sample: u32) -> Site {
    return Site(select(sample, site.sample, sample == OWN_SAMPLE), site.outer, site.channel, site.inner);
}

// The coefficients of the quad that starts at `first`, as if all its lanes lay in `sample`.
fn quad_coefficients(first: u32, sample: u32) -> Coefficients {
    let site = locate(first);
    let a = within(site, sample);
    if site.inner + 3u < job.piece.inner {
        let statistics = statistics_of_one(stored_set(set_of(a)));
        return coefficients_of(statistics, vec4(a.sample), vec4(a.channel), false, vec4(valid_end_at(a)));
    }
    let second = next_site(site);
    let third = next_site(second);
    let b = within(second, sample);
    let c = within(third, sample);
    let d = within(next_site(third), sample);
    let one_row = site.channel + 3u < job.piece.channels;
    var statistics: Statistics;
    if ROW_SETS && one_row {
        statistics = statistics_of_one(stored_set(set_of(a)));
    } else {
        statistics = statistics_of(stored_set(set_of(a)), stored_set(set_of(b)), stored_set(set_of(c)), stored_set(set_of(d)));
    }
    let offsets = job.scale.at | job.bias.at | job.scale.per_sample | job.bias.per_sample | a.channel;
    return coefficients_of(
        statistics,
        vec4(a.sample, b.sample, c.sample, d.sample),
        vec4(a.channel, b.channel, c.channel, d.channel),
        one_row && job.piece.inner == 1u && offsets % 4u == 0u,
        vec4(valid_end_at(a), valid_end_at(b), valid_end_at(c), valid_end_at(d)),
    );
}

fn unit_coefficients(unit: u32, sample: u32) -> UnitCoefficients {
    var both: UnitCoefficients;
    both[0] = quad_coefficients(unit * LANES, sample);
    if TWO_QUADS { both[1] = quad_coefficients(unit * LANES + 4u, sample); }
    return both;
}
