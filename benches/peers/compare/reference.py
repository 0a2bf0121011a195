"""Seeded data for a workload, and its answer in f64."""

import math

import numpy as np

from .cases import EPS, ROW_LAYERS, Case
from .tensors import Array

SAMPLES = 1 << 18
# Far looser than what gpunorm allows itself: this asks whether a peer computed the right layer.
TOLERANCE = {"f32": 1e-3, "f16": 3e-2}


class Reference:
    """The values are exact in f16, so that one answer serves both types and both layouts."""

    def __init__(self, case: Case) -> None:
        random = np.random.default_rng(0)
        scale, bias, mean, spread, centre = random.uniform(0.5, 1.5, (5, case.channels))
        # With a variance of scale², a long chain of batch norms neither explodes nor dies out.
        self.parameters = np.array([scale, bias - 1, mean - 1, scale**2], np.float16)

        axis = len(case.shape) - 1 if case.layer in ROW_LAYERS else 1
        along = (-1,) + (1,) * (len(case.shape) - 1 - axis)
        values = random.standard_normal(case.shape, np.float32)
        # Channels differ, so that statistics taken over the wrong elements show.
        values *= spread.astype(np.float32).reshape(along)
        values += (centre - 0.75).astype(np.float32).reshape(along)
        self.values = values.astype(np.float16)

        flat = np.sort(np.append(random.integers(values.size, size=SAMPLES), [0, values.size - 1]))
        self.places = np.unravel_index(flat, case.shape)
        scale, bias, mean, var = self.parameters.astype(np.float64)[:, self.places[axis]]
        if case.layer != "batch":
            sets = self._sets(case)
            index = flat // sets.shape[2] % sets.shape[1]
            mean, var = _statistics(sets, centred=case.layer != "rms")[:, index]
        answer = (self.values[self.places] - mean) / np.sqrt(var + EPS) * scale
        answer += 0 if case.layer == "rms" else bias
        self.answer = answer / (1 + np.exp(-answer)) if case.silu else answer

    def _sets(self, case: Case) -> Array:
        """A view in which axes 0 and 2 share statistics."""
        batch, channels = case.shape[:2]
        if case.layer == "batch-training":
            return self.values.reshape(batch, channels, -1)
        counts = {"instance": batch * channels, "group": batch * case.groups}
        return self.values.reshape(1, counts.get(case.layer, math.prod(case.shape[:-1])), -1)

    def error(self, output: Array) -> float:
        """The worst error at the sampled places: absolute below 1, relative above."""
        errors = np.abs(output[self.places] - self.answer) / np.maximum(np.abs(self.answer), 1)
        return float(errors.max())


def _statistics(sets: Array, centred: bool) -> Array:
    moments = np.empty((2, sets.shape[1]))
    for index in range(sets.shape[1]):
        values = sets[:, index].astype(np.float64)
        mean = values.mean() if centred else 0.0
        moments[:, index] = mean, np.square(values - mean).mean()
    return moments
