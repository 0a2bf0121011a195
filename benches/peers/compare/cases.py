"""What is timed: the description of a case, and the workloads from real models."""

import math
from dataclasses import dataclass

from .peers import ROOT

EPS = 1e-5
ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
LAYERS = ("instance", "batch", "batch-training", "group", "layer", "rms")
ROW_LAYERS = ("layer", "rms")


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

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]

    @property
    def channels(self) -> int:
        """How long the scale and the bias are."""
        return self.shape[-1 if self.layer in ROW_LAYERS else 1]

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("nchw", "nhwc") if len(self.shape) > 2 else ("nchw",)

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
        return f"{self.name} {self.dtype} {self.layout}"

    def to_words(self) -> str:
        """The form in which a peer's process is sent the case."""
        words = (self.layer, self.shape_text, self.dtype, self.layout, self.groups, int(self.silu))
        return " ".join(map(str, words))

    @staticmethod
    def from_words(words: list[str]) -> "Case":
        layer, shape, dtype, layout, groups, silu = words
        sizes = tuple(map(int, shape.split(",")))
        return Case(layer, layer, sizes, dtype, layout, int(groups), silu == "1")


def _workload(line: str) -> Case:
    name, layer, shape, *options = line.split()
    values = {key: value for key, _, value in (option.partition("=") for option in options)}
    sizes = tuple(map(int, shape.split(",")))
    return Case(name, layer, sizes, groups=int(values.get("groups", 1)), silu="silu" in values)


_LIST = ROOT / "src" / "reference" / "workloads.txt"
WORKLOADS = tuple(_workload(line) for line in _LIST.read_text().splitlines() if line[0] != "#")
