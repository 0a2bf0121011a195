"""The peer's side of the protocol in `compare.process`."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from .. import tensors
from ..cases import Case
from ..outcome import MissingError, NoResultError, UnsupportedError
from ..tensors import Array

ONLY_PLAIN = "it is timed only on plain forward passes in f32 and f16"


class Layer(Protocol):
    """One case, loaded into one library."""

    settings: list[str]
    description: str

    def once(self, setting: str) -> Array:
        """One call's output, in the type and memory order of the input."""

    def prepare(self, setting: str, calls: int) -> Callable[[], object]:
        """A function that makes so many calls and waits for them."""


Load = Callable[[Case, Array, Array], Layer]


def main() -> None:
    """A worker's `start` opens the device, and returns what loads a case."""
    module, name, device, threads = sys.argv[1:]
    # Libraries print, so the replies get standard output to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        load: Load = import_module(f"compare.workers.{module}").start(name, device, int(threads))
    except Exception as fault:
        print(MissingError.status, *str(fault).split(), file=replies)
        return
    layer: Layer | None = None
    runs: dict[tuple[str, ...], Callable[[], object]] = {}

    def answer(request: str, *words: str) -> str:
        nonlocal layer
        if request == "load":
            layer = None
            runs.clear()
            case = Case.from_words(list(words))
            if module != "pytorch" and (case.backward or case.block or case.dtype == "bf16"):
                raise UnsupportedError(ONLY_PLAIN)
            layer = load(case, *tensors.read_inputs(Path(), case))
            return " ".join(layer.settings)
        assert layer
        if request == "check":
            layer.once(words[0]).tofile(tensors.OUTPUT)
            return layer.description
        if words not in runs:
            # Each may hold tensors on the device, and a slope needs only two.
            for old in list(runs)[:-1]:
                del runs[old]
            runs[words] = layer.prepare(words[0], int(words[1]))
        begin = time.perf_counter()
        runs[words]()
        return str(time.perf_counter() - begin)

    for line in sys.stdin:
        try:
            print("ok", answer(*line.split()), file=replies)
        except NoResultError as fault:
            print(fault.status, fault, file=replies)
        except Exception as fault:
            traceback.print_exc()
            print(NoResultError.status, " ".join(str(fault).split())[:300], file=replies)


if __name__ == "__main__":
    main()
