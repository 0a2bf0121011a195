"""PyTorch, eager or compiled. On CUDA the calls are replayed from a graph, free of Python."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..cases import EPS, Case
from ..outcome import MissingError
from ..tensors import OTHER, Array, read_tensor
from .serve import Load

Tensor = Any
Call = Callable[[], Tensor]


def _block(case: Case) -> Callable[..., Tensor]:
    """As models write it. `other` is the addend."""
    block, row, shape = case.block, case.shape[-1:], case.parameter_shape

    def forward(x: Tensor, scale: Tensor, bias: Tensor, other: Tensor) -> Tensor:
        if block == "add-rms":
            return functional.rms_norm(x + other, row, scale, EPS)
        if block == "adaln":
            y = functional.layer_norm(x, row, eps=EPS)
            return torch.addcmul(bias.view(shape), y, 1 + scale.view(shape))
        if block == "qk-norm":
            return functional.rms_norm(x, row, eps=EPS) * scale.view(shape)
        if block == "l2":
            return functional.normalize(x, dim=-1)
        if block == "channels-first":
            y = functional.layer_norm(x.movedim(1, -1), scale.shape, scale, bias, EPS)
            return y.movedim(-1, 1).contiguous()
        return functional.group_norm(x + other[:, :, :1, :1], case.groups, scale, bias, EPS)

    return forward


def _backward(forward: Callable[..., Tensor], arguments: list[Tensor], gradient: Tensor) -> Call:
    """The gradients of the input, the scale and the bias, from one forward pass."""
    wanted = [argument.requires_grad_() for argument in arguments[:3]]
    with torch.enable_grad():
        y = forward(*arguments)
    return lambda: torch.autograd.grad(y, wanted, gradient, retain_graph=True, allow_unused=True)[0]


def _layer(case: Case) -> Callable[..., Tensor]:
    kind, groups, silu, row = case.layer, case.groups, case.silu, case.shape[-1:]
    to_logical, to_memory, permutes = case.logical_axes, case.memory_axes, case.layout == "nhwc"

    def forward(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        x = x.permute(to_logical) if permutes else x
        if kind == "instance":
            y = functional.instance_norm(x, weight=scale, bias=bias, eps=EPS)
        elif kind == "group":
            y = functional.group_norm(x, groups, scale, bias, EPS)
        elif kind == "layer":
            y = functional.layer_norm(x, row, scale, bias, EPS)
        elif kind == "rms":
            y = functional.rms_norm(x, row, scale, EPS)
        else:
            y = functional.batch_norm(x, mean, var, scale, bias, kind != "batch", eps=EPS)
        y = functional.silu(y) if silu else y
        # Some layers answer channels-last input in NCHW, and the way back is part of the job.
        return y.permute(to_memory).contiguous() if permutes else y

    return forward


class TorchLayer:
    def __init__(
        self, compiled: bool, device: str, case: Case, values: Array, parameters: Array
    ) -> None:
        self._cuda = device == "cuda"
        self.settings = ["cuda-graph" if self._cuda else "cpu"]
        where = torch.cuda.get_device_name() if self._cuda else "the CPU"
        self.description = f"torch {torch.__version__} on {where}"
        self._stored = torch.from_numpy(values).dtype
        dtype = torch.bfloat16 if case.dtype == "bf16" else self._stored
        others = [read_tensor(Path(OTHER), case)] if case.backward or case.block else []
        arrays = (values, *parameters, *others)
        tensors = [torch.from_numpy(array).to(device, dtype) for array in arrays]
        arguments = tensors[:3] + tensors[5:] if case.block else tensors[:5]
        if case.layer.startswith("batch"):
            # cuDNN takes f16 input only with f32 parameters.
            arguments[1:] = [argument.float() for argument in arguments[1:]]
        forward = _block(case) if case.block else _layer(case)
        if compiled:
            # Past a few shapes of one function, the compiler would fall back to eager.
            torch.compiler.reset()
            forward = torch.compile(forward, fullgraph=True, dynamic=False)
        self._call: Call = partial(forward, *arguments)
        if case.backward:
            self._call = _backward(forward, arguments, tensors[5])
        self._call()

    def once(self, setting: str) -> Array:
        return np.asarray(self._call().to("cpu", self._stored).numpy())

    def prepare(self, setting: str, calls: int) -> Callable[[], object]:
        def run() -> None:
            for _ in range(calls):
                self._call()

        if not self._cuda:
            return run
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()

        def replay() -> None:
            graph.replay()
            torch.cuda.synchronize()

        return replay


def start(name: str, device: str, threads: int) -> Load:
    if device == "gpu" and not torch.cuda.is_available():
        raise MissingError("it found no CUDA device")
    torch.set_grad_enabled(False)
    torch.set_num_threads(threads)
    return partial(TorchLayer, name == "torch-compile", "cuda" if device == "gpu" else "cpu")
