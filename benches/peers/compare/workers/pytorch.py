"""PyTorch, eager or compiled. On CUDA the calls are replayed from a graph, free of Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from ..cases import EPS, Case
from ..outcome import MissingError
from ..tensors import Array
from .serve import Load

Tensor = Any


def _layer(case: Case) -> Callable[..., Tensor]:
    kind, groups, silu, row = case.layer, case.groups, case.silu, case.shape[-1:]
    to_logical, to_memory = case.logical_axes, case.memory_axes

    def forward(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        x = x.permute(to_logical)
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
        # Some layers answer channels-last input in NCHW, and the way back is part of the job.
        return (functional.silu(y) if silu else y).permute(to_memory).contiguous()

    return forward


class TorchLayer:
    def __init__(
        self, compiled: bool, device: str, case: Case, values: Array, parameters: Array
    ) -> None:
        self._cuda = device == "cuda"
        self.settings = ["cuda-graph" if self._cuda else "cpu"]
        where = torch.cuda.get_device_name() if self._cuda else "the CPU"
        self.description = f"torch {torch.__version__} on {where}"
        arguments = [torch.from_numpy(array).to(device) for array in (values, *parameters)]
        if case.layer.startswith("batch"):
            # cuDNN takes f16 input only with f32 parameters.
            arguments[1:] = [argument.float() for argument in arguments[1:]]
        forward = _layer(case)
        if compiled:
            # Past a few shapes of one function, the compiler would fall back to eager.
            torch.compiler.reset()
            forward = torch.compile(forward, fullgraph=True, dynamic=False)
        self._call = partial(forward, *arguments)
        self._call()

    def once(self, setting: str) -> Array:
        return np.asarray(self._call().cpu().numpy())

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
