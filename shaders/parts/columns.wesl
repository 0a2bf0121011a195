// The columns pattern: a team walks down one column of vectors, so each lane stays in its channel.
//
// Neighbouring teams take neighbouring columns. Where rows are narrow, they go on into the next
// `job.interleave - 1` rows, so that a workgroup still reads whole cache lines.

import package::kernel::job;
import super::integer::divide;
import super::job::Site;
import super::variant::{LANES, SLOTS, TEAM};
import super::walk::Walk;

// Every `interleave`th row of one sample from `first_row` on, or `vectors` of those.
fn walk_rows(sample: u32, column: u32, first_row: u32, interleave: u32, vectors: u32, rank: u32) -> Walk {
    let width = job.length / LANES;
    let origin = Site(sample * job.rows * width + column, sample, 0u, column * LANES);
    let down = Site(width, 0u, 1u, 0u);
    let site = origin + (first_row + rank * interleave) * down;
    return Walk(origin, 0u, site, interleave * down, vectors, i32(vectors - rank), 0u);
}

fn walk_down_column(team: u32, rank: u32) -> Walk {
    let sample = divide(team, job.length / LANES);
    return walk_rows(sample.quotient, sample.rest, 0u, 1u, job.rows, rank);
}

// A chunk is `job.rounds` batches.
fn walk_down_chunk(team: u32, rank: u32) -> Walk {
    let line = divide(team, job.length / LANES);
    let sample = divide(line.quotient, job.chunks);
    let band = divide(sample.rest, job.interleave);
    let reach = job.rounds * SLOTS * TEAM;
    let first_row = band.quotient * reach * job.interleave + band.rest;
    let rows_left = job.rows - min(first_row, job.rows);
    let vectors = min(divide(rows_left + job.interleave - 1u, job.interleave).quotient, reach);
    return walk_rows(sample.quotient, line.rest, first_row, job.interleave, vectors, rank);
}
