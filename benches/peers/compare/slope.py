"""Time per call, as the slope between a short and a long run of calls.

What both runs pay once, such as a transfer or a wait for the device, drops out.
"""

import statistics
from collections.abc import Callable

from .outcome import NoResultError

# Long enough to hold a GPU's clocks up, and to stand clear of the noise in the fixed cost.
SHORT_RUN_SECONDS = 0.015
MOST_CALLS = 150


def micros_per_call(run: Callable[[int], float], rounds: int) -> float:
    """`run` makes so many calls and returns their seconds. Its first use of a count compiles."""

    def slopes(calls: int, count: int) -> list[float]:
        return [(run(3 * calls) - run(calls)) / (2 * calls) for _ in range(count)]

    calls = 1
    while True:
        _, *samples = slopes(calls, 3)
        slope = min(samples)
        if calls == MOST_CALLS or slope * calls >= SHORT_RUN_SECONDS:
            slope = statistics.median(samples + slopes(calls, rounds - len(samples)))
            # Noise can make the first two samples look long enough.
            if calls == MOST_CALLS or slope * calls >= SHORT_RUN_SECONDS / 2:
                break
        wanted = int(SHORT_RUN_SECONDS / max(slope, 1e-9)) + 1
        calls = min(max(wanted, 2 * calls), 16 * calls, MOST_CALLS)
    if slope <= 0:
        raise NoResultError("the longer run of calls was no slower: the machine is too noisy")
    return slope * 1e6
