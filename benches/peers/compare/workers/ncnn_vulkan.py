"""ncnn on Vulkan. It has no batch axis, so samples become further channels or rows."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from ..cases import EPS, ROW_LAYERS, Case
from ..outcome import MissingError, UnsupportedError
from ..tensors import Array
from .serve import Load

WEIGHTS = Path("ncnn.bin")


class NcnnLayer:
    def __init__(self, case: Case, values: Array, parameters: Array) -> None:
        if case.layout == "nhwc":
            raise UnsupportedError("it has no channels-last layout")
        if case.layer == "batch-training":
            raise UnsupportedError("it does not train")
        self._case = case
        self.settings = ["f32-arithmetic"] + ["f16-arithmetic"] * (case.dtype == "f16")
        gpu = ncnn.get_gpu_info(ncnn.get_default_gpu_index())
        self.description = f"ncnn {ncnn.__version__} on {gpu.device_name()}"

        batch, width = case.shape[0], case.shape[-1]
        if case.layer in ROW_LAYERS:
            self._source, count = f"0={width} 1={batch}", width
        elif case.layer == "batch":
            values, count = values.swapaxes(0, 1), case.channels
            self._source = f"0={width} 1={batch * math.prod(case.shape[2:-1])} 2={count}"
        else:
            parameters, count = np.tile(parameters, batch), batch * case.channels
            self._source = f"0={width} 1={math.prod(case.shape[2:-1])} 2={count}"
        self._values = values
        values.astype(np.float32, order="C", copy=False).tofile(WEIGHTS)
        # The operator, its options, and the rows of the parameters in the order that it reads them.
        self._operator, self._options, rows = {
            "instance": ("InstanceNorm", f"0={count} 1={EPS:e} 2=1", [0, 1]),
            "batch": ("BatchNorm", f"0={count} 1={EPS:e}", [0, 2, 3, 1]),
            "group": ("GroupNorm", f"0={batch * case.groups} 1={count} 2={EPS:e} 3=1", [0, 1]),
            "layer": ("LayerNorm", f"0={count} 1={EPS:e} 2=1", [0, 1]),
            "rms": ("RMSNorm", f"0={count} 1={EPS:e} 2=1", [0]),
        }[case.layer]
        self._weights = parameters[rows].astype(np.float32).tobytes()

    def _net(self, setting: str, calls: int, crop: bool) -> Any:
        """The input is a constant, which stays on the device. `crop` reads back only a corner."""
        link = [(self._operator, self._options)] + [("Swish", "")] * self._case.silu
        layers = link * calls + [("Crop", "0=0 1=0 2=0 3=1 4=1 5=4")] * crop
        blobs = [f"b{index}" for index in range(len(layers))] + ["y"]
        lines = ["7767517", f"{len(blobs)} {len(blobs)}", f"MemoryData x 0 1 b0 {self._source}"]
        for index, (operator, options) in enumerate(layers):
            lines.append(f"{operator} l{index} 1 1 {blobs[index]} {blobs[index + 1]} {options}")

        net, half = ncnn.Net(), self._case.dtype == "f16"
        net.opt.use_vulkan_compute = True
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = half
        net.opt.use_bf16_packed = net.opt.use_bf16_storage = False
        net.opt.use_fp16_arithmetic = setting == "f16-arithmetic"
        with WEIGHTS.open("r+b") as file:
            file.seek(4 * self._values.size)
            file.write(self._weights * calls)
        if net.load_param_mem("\n".join(lines) + "\n") or net.load_model(str(WEIGHTS)):
            raise RuntimeError("the model did not load")
        if not all(layer.support_vulkan for layer in net.layers()):
            raise UnsupportedError("a layer would run on the CPU")
        return net

    def once(self, setting: str) -> Array:
        output = _extract(self._net(setting, 1, crop=False)).reshape(self._values.shape)
        output = output.swapaxes(0, 1) if self._case.layer == "batch" else output
        return output.astype(self._values.dtype, order="C")

    def prepare(self, setting: str, calls: int) -> Callable[[], object]:
        return partial(_extract, self._net(setting, calls, crop=True))


def _extract(net: Any) -> Array:
    with net.create_extractor() as extractor:
        status, output = extractor.extract("y")
        if status:
            raise RuntimeError(f"extract returned {status}")
        return np.array(output)


def start(name: str, device: str, threads: int) -> Load:
    if not ncnn.get_gpu_count():
        raise MissingError("it found no Vulkan device")
    return NcnnLayer
