"""Sets up, runs one of the two modes, and writes the results."""

import json
import math
import os
import sys
import time
from argparse import Namespace
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

from . import charts, report, sweep
from .cases import ELEMENT_BYTES, WORKLOADS, Case
from .clocks import log_clocks
from .command_line import cold_start
from .gpunorm import Gpunorm
from .options import parse
from .outcome import Deadline, NoResultError
from .peers import PEERS, ROOT, TARGET, Peer, cargo_build
from .shapes import random_cases
from .side_by_side import Comparison


def _peers(options: Namespace) -> list[Peer]:
    if options.peers:
        return [peer for peer in PEERS if peer.name in options.peers]
    return [peer for peer in PEERS if (peer.kind == "cpu") == (options.device == "cpu")]


def _cases(options: Namespace) -> list[Case]:
    """The smallest come first, so that a run that is cut short has lost the fewest."""
    on_cpu = options.device == "cpu"
    dtypes = options.dtypes or ["f32", "bf16" if on_cpu else "f16"]
    if options.random:
        drawn = islice(random_cases(options.seed, options.max_bytes, dtypes), options.count)
        return sorted(drawn, key=lambda case: case.size)
    cases = [
        replace(case, dtype=dtype, layout=layout, backward=backward)
        for case in sorted(WORKLOADS, key=lambda case: math.prod(case.shape))
        for layout in case.layouts
        for dtype in dtypes
        for backward in (False, True)
        if not backward or (options.backward and not case.block and not case.silu)
    ]
    filters = {"name": options.workloads, "layout": options.layouts}
    for attribute, wanted in filters.items():
        cases = [case for case in cases if not wanted or getattr(case, attribute) in wanted]
    return [case for case in cases if case.size <= options.max_bytes]


def _sweep(options: Namespace, gpunorm: Gpunorm, budget: Deadline) -> tuple[str, dict[str, object]]:
    starts = cold_start(gpunorm, budget)
    routes = options.routes or ["buffers"] * (options.device == "gpu") + ["slices", "files"]
    cases = random_cases(options.seed, options.max_bytes, options.dtypes or list(ELEMENT_BYTES))
    chosen = islice(cases, options.count)
    samples = list(sweep.run(gpunorm, chosen, routes, budget, options.patience))
    records = list(map(asdict, samples))
    return sweep.markdown(samples, starts), {"cold_start_millis": starts, "samples": records}


def main() -> None:
    options = parse()
    peers = _peers(options) if options.mode == "peers" else []
    if options.mode == "peers" and not _cases(options):
        sys.exit("the filters leave no workload")
    if not options.no_setup:
        if not options.gpunorm and not cargo_build(ROOT, "--features", "cli"):
            sys.exit("gpunorm could not be built")
        for peer in peers:
            peer.set_up()
    if options.setup_only:
        return

    start, budget = time.monotonic(), Deadline(options.budget)
    os.environ.update(RAYON_NUM_THREADS=str(options.threads), ORT_DISABLE_TELEMETRY="1")
    folder: Path = options.output or TARGET / "compare" / f"{options.mode}-{options.device}"
    folder.mkdir(parents=True, exist_ok=True)
    binary = (options.gpunorm or TARGET / "release" / "gpunorm").resolve()
    gpunorm = Gpunorm(binary, options.device, options.rounds)
    device, hardware = gpunorm.describe(budget)
    with log_clocks(folder / "clocks.csv"):
        if options.mode == "sweep":
            text, data = _sweep(options, gpunorm, budget)
        else:
            comparison = Comparison(gpunorm, hardware, options.threads, budget, options.patience)
            results = comparison.run(_cases(options), peers, folder)
            text, data = report.markdown(results, peers), {"results": list(map(asdict, results))}

    seconds = round(time.monotonic() - start)
    about = {"device": device, "hardware_gpu": hardware, "seconds": seconds}
    record = about | {"options": vars(options)} | data
    (folder / "results.json").write_text(json.dumps(record, indent=1, default=str) + "\n")
    text = f"# gpunorm on {device}\n\n{options.threads} CPU threads, {seconds} s.\n\n{text}"
    (folder / "results.md").write_text(text.rstrip() + "\n", encoding="utf-8")
    if options.mode == "peers":
        charts.draw(results, folder)
    print(f"{text}Written to {folder}")


if __name__ == "__main__":
    try:
        main()
    except NoResultError as fault:
        sys.exit(f"gpunorm did not run: {fault}")
