"""What is timed: the description of a case, and the workloads from real models."""

import math
from dataclasses import dataclass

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


_FIRST = ("nchw",)
_BOTH = ("nchw", "nhwc")
WORKLOADS = (
    (Case("arm", "instance", (1, 32, 256, 192)), _BOTH),
    (Case("wav2vec2", "instance", (1, 512, 31999)), _FIRST),
    (Case("style-transfer", "instance", (1, 32, 720, 1280)), _BOTH),
    (Case("cyclegan", "instance", (16, 256, 64, 64)), _BOTH),
    (Case("unet-3d", "instance", (2, 32, 128, 128, 128)), _BOTH),
    (Case("tiny", "instance", (1, 64, 32, 32)), _FIRST),
    (Case("resnet", "batch", (32, 256, 56, 56)), _BOTH),
    (Case("resnet-last", "batch", (256, 2048, 7, 7)), _BOTH),
    (Case("resnet-training", "batch-training", (32, 256, 56, 56)), _BOTH),
    (Case("diffusion", "group", (2, 320, 64, 64), groups=32, silu=True), _BOTH),
    (Case("vae", "group", (1, 128, 512, 512), groups=32, silu=True), _BOTH),
    (Case("transformer", "layer", (32768, 768)), _FIRST),
    (Case("llm", "rms", (8192, 4096)), _FIRST),
)
