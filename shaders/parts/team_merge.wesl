// Merges one record from each member of a team, as a butterfly. All of them get the same bits.

@if(backward) import super::gradient_sums as summaries;
@else import super::moments as summaries;
import super::team::{exchange, Member, SPACING};
import super::variant::{Bits, Records, TEAM};

fn merge_records(a: Bits, b: Bits) -> Bits {
    let both = summaries::combine(summaries::from_records(Records(a, a, a, a)), summaries::from_records(Records(b, b, b, b)));
    return summaries::to_records(both)[0];
}

fn team_merge(own: Bits, me: Member) -> Bits {
    var record = own;
    for (var distance = SPACING; distance < SPACING * TEAM; distance *= 2u) {
        let other = exchange(record, distance, me);
        let is_upper = (me.thread & distance) != 0u;
        record = merge_records(select(record, other, is_upper), select(other, record, is_upper));
    }
    return record;
}
