"""Seeded random cases that nothing was tuned to."""

import math
import random
from collections.abc import Iterator
from itertools import count

from .cases import ELEMENT_BYTES, LAYERS, ROW_LAYERS, Case

SMALLEST = 1000
FAMILIES = ("round", "odd", "1-channel", "3-channel", "7x7", "one-plane", "flat")


def _log_uniform(source: random.Random, low: float, high: float) -> int:
    return round(math.exp(source.uniform(math.log(low), math.log(max(low, high)))))


def _shape(source: random.Random, family: str, elements: int) -> tuple[int, ...]:
    """N,C,... with at most so many elements, and more than a quarter as many."""
    channels = _log_uniform(source, 2, min(2048, elements // 49))
    if family == "one-plane":
        return (1, 1, elements)
    if family == "flat":
        return (elements // channels, channels)
    if family == "7x7":
        return (elements // (49 * channels), channels, 7, 7)
    special = {"1-channel": 1, "3-channel": 3, "odd": channels | 1}
    channels = special.get(family, 1 << channels.bit_length() - 1)
    batch = _log_uniform(source, 1, min(64, elements // (32 * channels)))
    plane = elements // (batch * channels)
    height = _log_uniform(source, plane**0.4, plane**0.5)
    if family == "round":
        height = 1 << height.bit_length() - 1
        return (batch, channels, height, plane // height // 4 * 4)
    return (batch, channels, (height - 1) | 1, (plane // height - 1) | 1)


def random_cases(seed: int, max_bytes: int, dtypes: list[str]) -> Iterator[Case]:
    """Layers, directions and families go round in cycles of coprime length, so that a short
    sweep has them all and 84 cases have every combination.
    """
    source = random.Random(seed)
    for index in count():
        layer, backward = LAYERS[index // 2 % len(LAYERS)], index % 2 == 1
        family, dtype = FAMILIES[index % len(FAMILIES)], source.choice(dtypes)
        elements = _log_uniform(source, SMALLEST, max_bytes) // ELEMENT_BYTES[dtype]
        shape = _shape(source, family, elements)
        layout, groups = source.choice(("nchw", "nhwc")), 1
        if layer in ROW_LAYERS:
            split = 2 if len(shape) > 2 else 1
            shape, layout = (math.prod(shape[:split]), math.prod(shape[split:])), "nchw"
        elif layer in ("instance", "group") and family == "flat":
            # A plane of one element has no spread to normalize.
            shape = (shape[0] // 3, shape[1], 3)
        if layer == "group":
            groups = source.choice([n for n in range(1, 33) if shape[1] % n == 0])
        name = f"{layer} {'x'.join(map(str, shape))}" + f"/{groups}" * (layer == "group")
        yield Case(name, layer, shape, dtype, layout, groups, backward=backward)
