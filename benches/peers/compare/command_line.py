"""Times whole processes: `gpunorm run` on files, a copy of those files, and the cold start."""

import os
import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from .cases import Case
from .gpunorm import Gpunorm, Row, execute, layer_words
from .outcome import Deadline
from .tensors import DTYPES

REPEATS = 3
NO_SHADER_CACHE = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}


def _micros(command: list[str], deadline: Deadline, env: Mapping[str, str]) -> float:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        execute(command, deadline, {**os.environ, **env})
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) * 1e6


def on_files(gpunorm: Gpunorm, case: Case, deadline: Deadline, shader_cache: bool = True) -> Row:
    """Backward, the command runs both passes and writes two tensors."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tensor, vector = folder / "input.npy", folder / "vector.npy"
        random = np.random.default_rng(0)
        np.save(tensor, random.random(case.memory_shape, np.float32).astype(DTYPES[case.dtype]))
        np.save(vector, 0.5 + random.random(case.channels, np.float32))
        output = folder / ("output.safetensors" if case.backward else "output.npy")
        files = {"--input": tensor, "--output": output, "--scale": vector}
        files |= {"--mean": vector, "--var": vector} if case.layer == "batch" else {}
        files |= {"--grad-output": tensor} if case.backward else {}
        words = [f"{option}={path}" for option, path in files.items()]
        run = gpunorm.command("run", *layer_words(case), *words)
        # Not `cp`, which may share blocks and move no data.
        copy = ["dd", f"if={tensor}", f"of={folder / 'copy.npy'}", f"bs={1 << 20}"]
        env = {} if shader_cache else NO_SHADER_CACHE
        return Row("auto", "", _micros(run, deadline, env), _micros(copy, deadline, {}), "")


def cold_start(gpunorm: Gpunorm, deadline: Deadline) -> dict[str, float]:
    """Milliseconds from starting the process to its end, on a tensor too small to matter."""
    case = Case("cold", "instance", (1, 4, 8, 8))
    ways = {"--device auto": (replace(gpunorm, device="auto"), True)}
    ways[f"--device {gpunorm.device}"] = gpunorm, True
    if gpunorm.device == "gpu":
        ways["--device gpu, without the driver's shader cache"] = gpunorm, False
    return {
        label: on_files(which, case, deadline, cache).micros / 1e3
        for label, (which, cache) in ways.items()
    }
