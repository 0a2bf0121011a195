// The rows pattern: a team of neighbouring invocations walks a run, a contiguous part of one set.
//
// A ragged run starts or ends inside a vector. Its body is the whole vectors, and its edges are the
// two that it shares with its neighbours. Only edges need a mask for each lane.

import package::kernel::job;
import super::integer::divide_up;
import super::job::Site;
import super::variant::{Mask, LANES, LANE_NUMBERS, QUADS, SLOTS, TEAM};
import super::walk::{fetch_lanes, Slot, Walk};

const STEP = Site(1u, 0u, 0u, LANES);

fn start_of(run: u32) -> u32 {
    return job.lead + run * job.length;
}

// Before the run's start, the column wraps around.
fn site_in(run: u32, vector: u32) -> Site {
    return Site(vector, 0u, run, vector * LANES - start_of(run));
}

struct Body {
    first: Site,
    vectors: u32,
}

fn body_of(run: u32) -> Body {
    @if(ragged) {
        let first = divide_up(start_of(run), LANES);
        return Body(site_in(run, first), start_of(run + 1u) / LANES - first);
    }
    @else return Body(Site(run * (job.length / LANES), 0u, run, 0u), job.length / LANES);
}

// A chunk is `rounds` batches of the body. The first one also has the edges.
fn walk_along(run: u32, chunk: u32, rounds: u32, rank: u32) -> Walk {
    let body = body_of(run);
    let reach = rounds * SLOTS * TEAM;
    let before = chunk * reach;
    let vectors = min(body.vectors - before, reach);
    var walk = Walk(body.first, 0u, body.first + (before + rank) * STEP, STEP, vectors, i32(vectors - rank), 0u);
    @if(ragged) {
        walk.origin = site_in(run, start_of(run) / LANES);
        walk.origin_lane = start_of(run) % LANES;
        walk.edge_elements = select(0u, job.length - body.vectors * LANES, chunk == 0u);
    }
    return walk;
}

struct Edge {
    slot: Slot,
    // The lanes that are in the run.
    inside: Mask,
}

fn fetch_edge(run: u32, at_end: bool, wanted: bool) -> Edge {
    let boundary = start_of(run + u32(at_end));
    let exists = wanted & (boundary % LANES != 0u);
    var inside: Mask;
    for (var quad = 0u; quad < QUADS; quad++) {
        let is_before = LANE_NUMBERS + quad * 4u < vec4(boundary % LANES);
        inside[quad] = (is_before == vec4(at_end)) & vec4(exists);
    }
    let site = site_in(run, select(start_of(run), boundary, exists) / LANES);
    return Edge(fetch_lanes(site, exists, inside), inside);
}

// The first two members take the edges in turn, so a vector that two runs share goes to the same
// member in both. A team of one is only given runs with a single edge.
fn fetch_own_edge(run: u32, chunk: u32, rank: u32) -> Edge {
    let at_end = select((run + rank) % 2u == 1u, start_of(run) % LANES == 0u, TEAM == 1u);
    return fetch_edge(run, at_end, (rank < 2u) & (chunk == 0u));
}
