"""The files through which tensors reach a peer and come back: raw elements in memory order."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cases import Case

Array = NDArray[np.floating[Any]]
# NumPy has no bf16. The values are exact in both 16-bit types.
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": np.float16}
INPUT, OTHER, PARAMETERS, OUTPUT = "input.bin", "other.bin", "parameters.bin", "output.bin"


def write_tensor(path: Path, case: Case, values: Array) -> None:
    values.transpose(case.memory_axes).astype(DTYPES[case.dtype], order="C").tofile(path)


def write_parameters(folder: Path, case: Case, parameters: Array) -> None:
    parameters.astype(DTYPES[case.dtype]).tofile(folder / PARAMETERS)


def read_tensor(path: Path, case: Case) -> Array:
    values: Array = np.fromfile(path, DTYPES[case.dtype])
    return values.reshape(case.memory_shape)


def read_inputs(folder: Path, case: Case) -> tuple[Array, Array]:
    """The input, and the scale, bias, mean and variance as four rows."""
    parameters: Array = np.fromfile(folder / PARAMETERS, DTYPES[case.dtype])
    return read_tensor(folder / INPUT, case), parameters.reshape(4, -1)


def map_output(folder: Path, case: Case) -> Array:
    """The output as N,C,..., without reading it all."""
    values: Array = np.memmap(folder / OUTPUT, DTYPES[case.dtype], "r")
    return values.reshape(case.memory_shape).transpose(case.logical_axes)
