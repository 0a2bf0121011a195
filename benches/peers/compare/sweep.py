"""Times random cases by every route into the library, and ranks the worst."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from .cases import Case
from .command_line import on_files
from .gpunorm import Gpunorm, Row, bench_words
from .markdown import table
from .outcome import Deadline, NoResultError

ROUTES = ("buffers", "slices", "files", "tuner")
NEAR_BEST = 1.1


@dataclass
class Sample:
    case: Case
    route: str
    rows: list[Row] = field(default_factory=list)
    status: str = "ok"
    detail: str = ""

    def __str__(self) -> str:
        return " ".join(bench_words(self.case))

    @property
    def pick(self) -> Row:
        """What the tuner chose, or else Auto."""
        return self.rows[-1 if self.route == "tuner" else 0]

    @property
    def pick_over_best(self) -> float:
        """Rows that ran the pick's own plan differ from it only by noise, so they are left out."""
        field = "choice" if self.route == "tuner" else "strategy"
        others = [r.micros for r in self.rows if getattr(r, field) != getattr(self.pick, field)]
        return self.pick.micros / min([self.pick.micros, *others])


def run(
    gpunorm: Gpunorm,
    cases: Iterable[Case],
    routes: list[str],
    budget: Deadline,
    patience: float,
) -> Iterator[Sample]:
    for case in cases:
        for route in routes:
            sample, deadline = Sample(case, route), Deadline(patience, budget)
            if route == "files" and case.dtype == "bf16":
                # .npy has no bf16.
                sample.case = replace(case, dtype="f16")
            try:
                deadline.left()
                print(f"{route}: {sample}", file=sys.stderr)
                if route == "files":
                    sample.rows = [on_files(gpunorm, sample.case, deadline)]
                else:
                    options = ["--slices", "--strategy", "auto"] if route == "slices" else []
                    options += ["--tune"] if route == "tuner" else []
                    sample.rows = gpunorm.bench(case, deadline, *options)
            except NoResultError as fault:
                sample.status, sample.detail = fault.status, str(fault)
            yield sample


def _ratios(route: str, samples: list[Sample]) -> str:
    rows = [
        [
            f"{auto.copies:.2f}",
            f"`{sample}`",
            f"{sample.case.size / 1e6:.3f}",
            f"{auto.micros:.1f}",
            f"{auto.copy_micros:.1f}",
            auto.strategy,
        ]
        for sample in sorted(samples, key=lambda sample: -sample.pick.copies)
        for auto in [sample.pick]
    ]
    header = ["Copies", "Case", "MB", "µs", "Copy, µs", "Ran"]
    return table(f"Through {route}, worst first", header, rows)


def _misses(who: str, samples: list[Sample]) -> str:
    missed = [sample for sample in samples if sample.pick_over_best > NEAR_BEST]
    near, total = len(samples) - len(missed), len(samples)
    rows = [
        [
            f"{sample.pick_over_best:.2f}",
            f"`{sample}`",
            sample.pick.choice,
            min(sample.rows, key=lambda row: row.micros).choice,
        ]
        for sample in sorted(missed, key=lambda sample: -sample.pick_over_best)
    ]
    share = f"{near} of {total} shapes ({near / total:.0%})"
    title = f"{who} is within {NEAR_BEST - 1:.0%} of the best row on {share}; the misses"
    return table(title, ["Over the best", "Case", who, "Best"], rows)


def markdown(samples: list[Sample], cold_start: dict[str, float]) -> str:
    timed = {route: [s for s in samples if s.route == route and s.rows] for route in ROUTES}
    starts = ([way, f"{millis:.1f}"] for way, millis in cold_start.items())
    absent = ([f"`{s}`", s.route, s.status, s.detail] for s in samples if not s.rows)
    return "".join(
        [
            *(_ratios(route, some) for route, some in timed.items() if some),
            _misses("Auto", timed["buffers"]) if timed["buffers"] else "",
            _misses("The tuner", timed["tuner"]) if timed["tuner"] else "",
            table("Cold start to the first result", ["Device", "ms"], starts),
            table("What has no figure", ["Case", "Route", "Status", "Detail"], absent),
        ]
    )
