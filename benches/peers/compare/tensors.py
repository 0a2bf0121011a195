"""The files through which tensors reach a peer and come back: raw elements in memory order."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cases import Case

Array = NDArray[np.floating[Any]]
DTYPES = {"f32": np.float32, "f16": np.float16}
INPUT, PARAMETERS, OUTPUT = "input.bin", "parameters.bin", "output.bin"


def write_inputs(folder: Path, case: Case, values: Array, parameters: Array) -> None:
    values.transpose(case.memory_axes).astype(DTYPES[case.dtype], order="C").tofile(folder / INPUT)
    parameters.astype(DTYPES[case.dtype]).tofile(folder / PARAMETERS)


def read_inputs(folder: Path, case: Case) -> tuple[Array, Array]:
    """The input, and the scale, bias, mean and variance as four rows."""
    values: Array = np.fromfile(folder / INPUT, DTYPES[case.dtype])
    parameters: Array = np.fromfile(folder / PARAMETERS, DTYPES[case.dtype])
    return values.reshape(case.memory_shape), parameters.reshape(4, -1)


def map_output(folder: Path, case: Case) -> Array:
    """The output as N,C,..., without reading it all."""
    values: Array = np.memmap(folder / OUTPUT, DTYPES[case.dtype], "r")
    return values.reshape(case.memory_shape).transpose(case.logical_axes)
