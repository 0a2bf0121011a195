"""Logs an NVIDIA card's clocks, since a fall in them can double a timing."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

QUERY = "--query-gpu=timestamp,name,clocks.sm,clocks.mem,utilization.gpu"


@contextmanager
def log_clocks(path: Path) -> Iterator[None]:
    if not shutil.which("nvidia-smi"):
        yield
        return
    command = ["nvidia-smi", QUERY, "--format=csv", "--loop-ms=500"]
    with path.open("w") as log, subprocess.Popen(command, stdout=log) as logger:
        try:
            yield
        finally:
            logger.terminate()
