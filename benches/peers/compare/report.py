"""The comparison as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import geometric_mean

from .markdown import table
from .peers import Peer
from .side_by_side import Result, cell


def best_of(result: Result, names: list[str]) -> tuple[float, str] | None:
    """The time of the fastest of these peers over gpunorm's, and its name."""
    ours, theirs = result.gpunorm.micros, {name: result.peers[name][0].micros for name in names}
    return min(((t / ours, name) for name, t in theirs.items() if t and ours), default=None)


def rivals(peers: list[Peer]) -> dict[str, list[str]]:
    """Whom gpunorm is set against: the best peer of each kind, and every peer alone."""
    groups = {
        f"best {label} peer": [peer.name for peer in peers if peer.kind == kind]
        for kind, label in (("portable", "portable"), ("cpu", "CPU"))
    }
    alone = {peer.name: [peer.name] for peer in peers}
    return {label: names for label, names in groups.items() if names} | alone


def _has_headroom(result: Result, names: list[str]) -> bool:
    case, best = result.case, best_of(result, names)
    if not (best and result.gpunorm.micros and result.copy_micros):
        return False
    copies = best[0] * result.gpunorm.micros / result.copy_micros
    return case.layout == "nchw" and case.layer in ("instance", "group") and copies > 1.5


_SUBSETS: dict[str, Callable[[Result, list[str]], bool]] = {
    "Forward": lambda result, names: not result.case.backward,
    "Backward": lambda result, names: result.case.backward,
    "Instance norm": lambda result, names: result.case.layer == "instance",
    "NCHW instance and group norm, peer over 1.5 copies": _has_headroom,
}


def _mean(results: list[Result], names: list[str]) -> str:
    ratios = [best[0] for result in results if (best := best_of(result, names))]
    return f"{geometric_mean(ratios):.2f}x ({len(ratios)})" if ratios else "unmeasured"


def _means(results: list[Result], peers: list[Peer]) -> Iterator[list[object]]:
    for label, names in rivals(peers).items():
        subsets = ([r for r in results if keep(r, names)] for keep in _SUBSETS.values())
        yield [label, *(_mean(subset, names) for subset in subsets)]


def _lost(results: list[Result]) -> Iterator[list[object]]:
    duels = [(best, r) for r in results for name in r.peers if (best := best_of(r, [name]))]
    for (ratio, name), result in sorted(duels, key=lambda duel: duel[0]):
        if ratio < 1:
            times = cell(result.gpunorm), cell(result.peers[name][0])
            yield [result.case, name, *times, f"{1 / ratio:.2f}"]


def _times(results: list[Result]) -> Iterator[list[object]]:
    for result in results:
        copy = f"{result.copy_micros:.1f}" if result.copy_micros else ""
        theirs = (cell(timings[0]) for timings in result.peers.values())
        yield [result.case, copy, cell(result.gpunorm), *theirs]


def _copies(results: list[Result], asked: list[str]) -> Iterator[list[object]]:
    for result in results:
        if rows := {row.asked: row for row in result.strategies}:
            size, copy = result.case.size, result.strategies[0].copy_micros
            ratios = (
                f"{row.copies:.2f}" + ("" if row.strategy == name else f" ({row.strategy})")
                for name in asked
                for row in [rows[name]]
            )
            yield [result.case, f"{size / 1e6:.1f}", f"{2 * size / copy / 1e3:.0f}", *ratios]


def _details(results: list[Result], ran: bool) -> Iterator[list[object]]:
    cases = defaultdict(list)
    for result in results:
        for name, timings in ({"gpunorm": [result.gpunorm]} | result.peers).items():
            for timing in timings[:1] if ran else timings:
                if (timing.micros is not None) == ran:
                    cases[name, timing.setting, timing.status, timing.detail].append(result.case)
    for key, which in sorted(cases.items()):
        listed = "all" if len(which) == len(results) else ", ".join(map(str, which))
        yield [*key, len(which) if ran else listed]


def markdown(results: list[Result], peers: list[Peer]) -> str:
    asked = list(dict.fromkeys(row.asked for result in results for row in result.strategies))
    details = ["Library", "Setting", "Status", "Detail", "Cases"]
    sections = [
        (
            "Speed-up in geometric mean (number of cases)",
            ["Against", *_SUBSETS],
            _means(results, peers),
        ),
        ("Cases lost", ["Case", "Peer", "gpunorm, µs", "Peer, µs", "Slower by"], _lost(results)),
        (
            "Microseconds per call, with buffers reused",
            ["Case", "copy", "gpunorm", *(peer.name for peer in peers)],
            _times(results),
        ),
        ("Time over a copy", ["Case", "MB", "Copy, GB/s", *asked], _copies(results, asked)),
        ("What ran", details, _details(results, ran=True)),
        ("What has no figure", details, _details(results, ran=False)),
    ]
    return "".join(table(*section) for section in sections)
