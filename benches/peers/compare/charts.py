"""The comparison as SVG charts: a row for each case, a marker for each series."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .report import best_of
from .side_by_side import Result

# Mid-tones on a clear background read on light and dark pages alike.
INK = "#7d8590"
SERIES = (("#2f81f7", "o"), ("#d9730d", "s"), ("#1a9e77", "^"), ("#b362d6", "D"), ("#d6455d", "v"))

Points = dict[str, dict[str, float]]


def _chart(path: Path, points: Points, label: str, unit: str) -> None:
    """`points` holds ratios by series and case, and `unit` names the line at 1."""
    path.unlink(missing_ok=True)
    points = {name: ratios for name, ratios in points.items() if ratios}
    cases = list(dict.fromkeys(case for ratios in points.values() for case in ratios))
    if not cases:
        return
    figure = Figure(figsize=(8, 1.3 + 0.2 * len(cases)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel=label)
    axes.axvline(1, color=INK, linestyle="--", label=unit)
    for index, (name, ratios) in enumerate(points.items()):
        colour, marker = SERIES[index % len(SERIES)]
        rows = [cases.index(case) for case in ratios]
        axes.plot(list(ratios.values()), rows, marker, color=colour, fillstyle="none", label=name)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5) if high < 50 * low else (1, 3)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color=INK, alpha=0.25)
    figure.legend(loc="outside upper center", ncols=len(points) + 1, frameon=False)
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def draw(results: list[Result], folder: Path) -> None:
    strategies: Points = {}
    peers: Points = {}
    for result in sorted(results, key=lambda result: result.case.name):
        for row in result.strategies:
            # A strategy that fell back to another would only repeat that one's marker.
            if row.asked in ("auto", row.strategy):
                strategies.setdefault(row.asked, {})[str(result.case)] = row.copies
        for name in result.peers:
            if best := best_of(result, [name]):
                peers.setdefault(name, {})[str(result.case)] = best[0]
    with matplotlib.rc_context():
        # Text stays text, and the same figures give the same file.
        matplotlib.rc("svg", fonttype="none", hashsalt="gpunorm")
        matplotlib.rc("font", size=9, **{"sans-serif": ["DejaVu Sans"]})
        for group in ("text", "xtick", "ytick"):
            matplotlib.rc(group, color=INK)
        matplotlib.rc("axes", edgecolor=INK, labelcolor=INK)
        _chart(folder / "strategies.svg", strategies, "Time over a copy's", "copy")
        _chart(folder / "peers.svg", peers, "Time over gpunorm's", "gpunorm")
