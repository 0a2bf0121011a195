// Memory access for tensors whose units are aligned 16-byte vectors.

fn load(port: u32, unit: u32) -> Unit {
    return read_cell(port, address(port, unit * LANES) / LANES);
}

fn store(port: u32, unit: u32, value: Unit, may_overhang: bool) {
    var stored = value;
    if may_overhang && (unit * LANES < job.piece.lead || (unit + 1u) * LANES > job.piece.end) {
        // No other invocation of this dispatch writes the unit, so its other lanes can be put back.
        let old = load(port, unit);
        stored = splice(unit, job.piece.lead, old, splice(unit, job.piece.end, value, old));
    }
    write_cell(port, address(port, unit * LANES) / LANES, stored);
}
