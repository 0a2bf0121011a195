"""What is timed: the description of a case, and the workloads from real models."""

import math
from dataclasses import dataclass

from .peers import ROOT

EPS = 1e-5
ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
LAYERS = ("instance", "batch", "batch-training", "group", "layer", "rms")
ROW_LAYERS = ("layer", "rms", "l2")


@dataclass(frozen=True)
class Case:
    name: str
    layer: str
    shape: tuple[int, ...]
    """N,C,... whatever the layout. Layer and RMS norm normalize the last axis."""
    dtype: str = "f32"
    layout: str = "nchw"
    groups: int = 1
    silu: bool = False
    backward: bool = False
    block: str = ""
    """What a model's block adds to the layer: one of `BLOCKS`' names."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]

    @property
    def channel_axis(self) -> int:
        is_last = self.layer in ROW_LAYERS and self.block != "channels-first"
        return len(self.shape) - 1 if is_last else 1

    @property
    def parameter_axes(self) -> tuple[int, ...]:
        """Those along which the scale and the bias vary."""
        return {"adaln": (0, 2), "qk-norm": (1, 2)}.get(self.block, (self.channel_axis,))

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        return tuple(n if axis in self.parameter_axes else 1 for axis, n in enumerate(self.shape))

    @property
    def channels(self) -> int:
        """How long the scale and the bias are."""
        return math.prod(self.parameter_shape)

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("nchw", "nhwc") if len(self.shape) > 2 and not self.block else ("nchw",)

    @property
    def memory_axes(self) -> tuple[int, ...]:
        axes = tuple(range(len(self.shape)))
        return (0, *axes[2:], 1) if self.layout == "nhwc" else axes

    @property
    def logical_axes(self) -> tuple[int, ...]:
        """The permutation that undoes `memory_axes`."""
        return tuple(map(self.memory_axes.index, range(len(self.shape))))

    @property
    def memory_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.memory_axes)

    @property
    def shape_text(self) -> str:
        return ",".join(map(str, self.shape))

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {self.layout}" + " backward" * self.backward

    def to_words(self) -> str:
        """The form in which a peer's process is sent the case."""
        words = (self.layer, self.shape_text, self.dtype, self.layout, self.groups, int(self.silu))
        return " ".join(map(str, (*words, "backward" if self.backward else self.block or "plain")))

    @staticmethod
    def from_words(words: list[str]) -> "Case":
        layer, shape, dtype, layout, groups, silu, work = words
        sizes, block = tuple(map(int, shape.split(","))), work * (work not in ("plain", "backward"))
        backward = work == "backward"
        return Case(layer, layer, sizes, dtype, layout, int(groups), silu == "1", backward, block)


def _workload(line: str) -> Case:
    name, layer, shape, *options = line.split()
    values = {key: value for key, _, value in (option.partition("=") for option in options)}
    sizes = tuple(map(int, shape.split(",")))
    return Case(name, layer, sizes, groups=int(values.get("groups", 1)), silu="silu" in values)


_LIST = ROOT / "src" / "reference" / "workloads.txt"
BLOCKS = (
    Case("add-rms", "rms", (8192, 4096), block="add-rms"),
    Case("adaln", "layer", (16, 1024, 1152), block="adaln"),
    Case("qk-norm", "rms", (4096, 32, 128), block="qk-norm"),
    Case("l2", "l2", (32768, 768), block="l2"),
    Case("channels-first", "layer", (64, 96, 56, 56), block="channels-first"),
    Case("time-embedding", "group", (16, 320, 64, 64), groups=32, block="time-embedding"),
)
WORKLOADS = (*(_workload(row) for row in _LIST.read_text().splitlines() if row[0] != "#"), *BLOCKS)
