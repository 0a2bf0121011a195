"""Time per call, as the slope between a short and a long run of calls.

What both runs pay once, such as a transfer or a wait for the device, drops out.
"""

import statistics
from collections.abc import Callable

from .outcome import NoResultError

# Long enough to hold a GPU's clocks up, and to stand clear of the noise in the fixed cost.
SHORT_RUN_SECONDS = 0.015


class Slope:
    """`run` makes so many calls and returns their seconds. Its first use of a count compiles."""

    def __init__(self, run: Callable[[int], float], most_calls: int) -> None:
        self._run, self._calls = run, 1
        while True:
            self._slope()
            self._samples = [self._slope(), self._slope()]
            slope = min(self._samples)
            if self._calls == most_calls or slope * self._calls >= SHORT_RUN_SECONDS:
                break
            wanted = int(SHORT_RUN_SECONDS / max(slope, 1e-9)) + 1
            self._calls = min(max(wanted, 2 * self._calls), 16 * self._calls, most_calls)
        self._samples.clear()

    def _slope(self) -> float:
        return (self._run(3 * self._calls) - self._run(self._calls)) / (2 * self._calls)

    def take_turn(self) -> None:
        self._samples.append(self._slope())

    def micros(self) -> float:
        slope = statistics.median(self._samples)
        if slope <= 0:
            raise NoResultError("the longer run of calls was no slower: the machine is too noisy")
        return slope * 1e6
