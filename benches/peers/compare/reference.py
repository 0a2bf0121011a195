"""Seeded data for a case, and its answer in f64."""

import numpy as np

from .cases import EPS, ROW_LAYERS, Case
from .tensors import Array

SAMPLES = 1 << 18
# Far looser than what gpunorm allows itself: this asks whether a peer computed the right layer.
TOLERANCE = {"f32": 1e-3, "f16": 3e-2, "bf16": 1e-1}


def _exact(values: Array) -> Array:
    """Values that every type holds, so that one answer serves them all."""
    bits = values.astype(np.float32, copy=False).view(np.uint32) & np.uint32(0xFFFF0000)
    return bits.view(np.float32).astype(np.float16)


class Reference:
    """The answer is the output, or backward the input's gradient."""

    def __init__(self, case: Case) -> None:
        self._case, random = case, np.random.default_rng(0)
        scale, bias, mean, spread, centre = random.uniform(0.5, 1.5, (5, case.channels))
        # With a variance of scale², a long chain of batch norms neither explodes nor dies out.
        self.parameters = _exact(np.array([scale, bias - 1, mean - 1, scale**2]))

        values = random.standard_normal(case.shape, np.float32)
        # Channels differ, so that statistics taken over the wrong elements show.
        values *= spread.astype(np.float32).reshape(case.parameter_shape)
        values += (centre - 0.75).astype(np.float32).reshape(case.parameter_shape)
        self.values = _exact(values)
        self.other = np.flip(self.values)
        """The addend, or the output's gradient. A time embedding is its first position."""

        flat = np.sort(np.append(random.integers(values.size, size=SAMPLES), [0, values.size - 1]))
        self.places = np.unravel_index(flat, case.shape)
        self.answer = self._answer()[self.places]

    def _mean(self, values: Array) -> Array:
        """Of each set, in a shape that broadcasts."""
        case, rank = self._case, len(self._case.shape)
        if case.layer == "group":
            means = values.reshape(case.shape[0], case.groups, -1).mean(2)
            by_channel: Array = means.repeat(case.shape[1] // case.groups, 1)
            return by_channel.reshape(case.shape[:2] + (1,) * (rank - 2))
        axes = (0,) * (case.layer == "batch-training") + tuple(range(2, rank))
        axes = (case.channel_axis,) if case.layer in ROW_LAYERS else axes
        return np.asarray(values.mean(axes, keepdims=True))

    def _answer(self) -> Array:
        case, x = self._case, self.values.astype(np.float64)
        scale, bias, mean, var = self.parameters.astype(float).reshape(4, *case.parameter_shape)
        if case.block in ("add-rms", "time-embedding"):
            x += self.other if case.block == "add-rms" else self.other[:, :, :1, :1]
        if case.layer == "l2":
            return np.asarray(x / np.linalg.norm(x, axis=-1, keepdims=True))
        is_centred, is_frozen = case.layer != "rms", case.layer == "batch"
        x -= mean if is_frozen else self._mean(x) * is_centred
        rstd = ((var if is_frozen else self._mean(x * x)) + EPS) ** -0.5
        x *= rstd
        if case.backward:
            scaled: Array = self.other * scale
            if not is_frozen:
                scaled -= self._mean(scaled) * is_centred + x * self._mean(scaled * x)
            return np.asarray(scaled * rstd)
        x *= scale + (case.block == "adaln")
        x += bias * is_centred
        return x / (1 + np.exp(-x)) if case.silu else x

    def error(self, output: Array) -> float:
        """The worst error at the sampled places: absolute below 1, relative above."""
        errors = np.abs(output[self.places] - self.answer) / np.maximum(np.abs(self.answer), 1)
        return float(errors.max())
