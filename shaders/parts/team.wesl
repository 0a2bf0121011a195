// Sums over a team of invocations. The whole workgroup must make each call.
//
// Along rows, a team's members are neighbours. Down columns, neighbours are in different teams, so
// that either way neighbours load neighbouring vectors. The order of additions is fixed, and every
// member gets the same bits.

import package::kernel::job;
import super::float::lane_total;
import super::job::workgroup_index;
import super::variant::{LANES_IN_USE, TEAM, WORKGROUP};

// How far apart the numbers of a team's members are.
override SPACING: u32;
// A sum takes this many shuffles, then this many turns through workgroup memory.
override SHUFFLES: u32;
override LEVELS: u32;
// Values that a member adds in one such turn, or fewer in the last.
override RADIX: u32;

// `workgroup_id` stays apart, because browsers count a whole struct as non-uniform if one member is.
struct Invocation {
    @builtin(local_invocation_index) index: u32,
    @if(subgroups) @builtin(subgroup_invocation_id) lane: u32,
    @if(subgroups) @builtin(subgroup_id) subgroup: u32,
    @if(subgroups) @builtin(subgroup_size) subgroup_size: u32,
    @if(subgroups) @builtin(num_subgroups) subgroups: u32,
}

struct Member {
    // Its number in the workgroup.
    thread: u32,
    // Its number in the team.
    rank: u32,
    // The team's number in the dispatch. One past the end repeats the last, and writes nothing.
    team: u32,
    exists: bool,
    can_shuffle: bool,
}

fn member_of(invocation: Invocation, workgroup: vec3u) -> Member {
    var me = Member(invocation.index, 0u, 0u, true, false);
    // Nothing ties subgroups to `local_invocation_index`, so members are numbered by subgroup. That
    // needs every subgroup to be full.
    @if(subgroups) {
        me.can_shuffle = (invocation.subgroups * invocation.subgroup_size == WORKGROUP) & (invocation.subgroup_size >= (SPACING << SHUFFLES));
        me.thread = select(me.thread, invocation.subgroup * invocation.subgroup_size + invocation.lane, me.can_shuffle);
    }
    me.rank = me.thread / SPACING % TEAM;
    @if(columns) {
        me.team = workgroup_index(workgroup) * job.tile + me.thread % SPACING;
        me.exists = me.thread % SPACING < job.tile;
    }
    @else {
        me.team = workgroup_index(workgroup) * (WORKGROUP / TEAM) + select(me.thread / TEAM, 0u, TEAM == WORKGROUP);
    }
    me.exists &= me.team < job.teams;
    me.team = min(me.team, job.teams - 1u);
    return me;
}

var<workgroup> posted: array<vec4u, WORKGROUP>;

fn post(value: vec4u, me: Member) {
    workgroupBarrier();
    posted[me.thread] = value;
    workgroupBarrier();
}

// The value of the invocation whose number differs from this one's in the bit `distance`.
fn exchange(value: vec4u, distance: u32, me: Member) -> vec4u {
    post(value, me);
    return posted[me.thread ^ distance];
}

fn team_sum(own: vec4f, me: Member) -> vec4f {
    var sum = own;
    @if(subgroups) if me.can_shuffle {
        for (var bit = 0u; bit < SHUFFLES; bit++) {
            sum += subgroupShuffleXor(sum, SPACING << bit);
        }
    } else {
        // `job.zero` keeps this rare path from being unrolled.
        for (var distance = SPACING + job.zero; distance < (SPACING << SHUFFLES); distance *= 2u) {
            sum += bitcast<vec4f>(exchange(bitcast<vec4u>(sum), distance, me));
        }
    }
    for (var level = 0u; level < LEVELS; level++) {
        const distance = (SPACING << SHUFFLES) << (level * firstTrailingBit(RADIX));
        const count = min(RADIX, SPACING * TEAM / distance);
        post(bitcast<vec4u>(sum), me);
        // Members that hold equal values read the same copy, which the memory broadcasts.
        let first = me.thread & ~(count * distance - SPACING);
        sum = vec4(0.0);
        for (var other = 0u; other < RADIX; other++) {
            if other < count { sum += bitcast<vec4f>(posted[first + other * distance]); }
        }
    }
    return sum;
}

// For each lane, the total of the lanes that are in its set.
fn across_set(counts: vec4u) -> vec4u {
    @if(columns) return counts;
    @else return vec4(dot(counts, vec4u(LANES_IN_USE)));
}

// For each lane, the total over all that the team holds of that lane's set.
fn set_total(own: vec4f, me: Member) -> vec4f {
    let used = select(vec4(0.0), own, LANES_IN_USE);
    @if(columns) return team_sum(used, me);
    @else return team_sum(vec4(lane_total(used), 0.0, 0.0, 0.0), me).xxxx;
}

// The same for two values, which along rows travel together.
fn set_totals(a: vec4f, b: vec4f, me: Member) -> array<vec4f, 2> {
    @if(columns) return array(set_total(a, me), set_total(b, me));
    @else {
        let used = array(select(vec4(0.0), a, LANES_IN_USE), select(vec4(0.0), b, LANES_IN_USE));
        let sums = team_sum(vec4(lane_total(used[0]), lane_total(used[1]), 0.0, 0.0), me);
        return array(sums.xxxx, sums.yyyy);
    }
}
