// The second half of a fused kernel: results for the batch that is still in registers.
//
// A compiler would keep every address and every widened value from the reduction, which for 16-bit
// tensors takes several times the registers of the data. With `repacks`, it cannot tell that they are
// the same, and computes them again.

import package::kernel::job;
import package::operands::{grad_sum, residual};
@if(backward) import super::backward as direction;
@else import super::forward as direction;
import super::formula::VectorCoefficients;
import super::job::Site;
import super::variant::{Bits, STORED_SLOTS};
import super::walk::{fetch, has_vector, site_of, Batch, Slot, Walk};

// `SLOTS / STORED_SLOTS`
override STORE_TURNS: u32;

fn store_held(batch: Batch, walk: Walk, coefficients: VectorCoefficients) {
    let usual = direction::for_usual_path(coefficients);
    var again = walk;
    @if(repacks) { again.site ^= Site(job.zero); }
    // A bit for each turn that was not stored.
    var skipped = 0u;
    for (var turn = 0u; turn < STORE_TURNS; turn++) {
        var slots: array<Slot, STORED_SLOTS>;
        for (var index = 0u; index < STORED_SLOTS; index++) {
            const slot = turn * STORED_SLOTS + index;
            slots[index] = for_results(batch[slot], site_of(again, slot));
        }
        skipped |= select(1u << turn, 0u, direction::store_usual(slots, usual));
    }
    // Those are read again, so that overflow and NaN cost the usual path neither code nor registers.
    @if(narrows) if skipped != 0u {
        for (var slot = 0u; skipped >> (slot / STORED_SLOTS) != 0u; slot++) {
            if (skipped >> (slot / STORED_SLOTS)) % 2u == 1u && has_vector(walk, slot) {
                direction::store(fetch(site_of(again, slot), true), coefficients);
            }
        }
    }
}

fn for_results(held: Slot, site: Site) -> Slot {
    var slot = held;
    slot.site = site;
    // The reduction does not need these, so they take no registers until now.
    @if(grad_sum) { slot.grad_sum = grad_sum::fetch(slot.site); }
    @if(residual && !backward) { slot.residual = residual::fetch(slot.site); }
    @if(repacks) {
        slot.input ^= Bits(job.zero);
        @if(addend) { slot.addend ^= Bits(job.zero); }
        @if(backward) { slot.grad_output ^= Bits(job.zero); }
    }
    return slot;
}
