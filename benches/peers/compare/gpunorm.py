"""Drives the `gpunorm` command."""

import json
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from .cases import Case
from .outcome import Deadline, NoResultError, last_line

_BLOCK_WORDS = {
    "add-rms": "--with-addend",
    "adaln": "--affine-along 0,2 --scale-offset 1",
    "qk-norm": "--affine-along 1,2",
    "l2": "--scale 1",
    "channels-first": "--axes 1",
    "time-embedding": "--addend-along 0,1",
}


@dataclass(frozen=True)
class Row:
    """A line of `gpunorm bench --json`, which has checked the output against f64."""

    asked: str
    strategy: str
    micros: float
    copy_micros: float
    device: str
    choice: str = ""

    @property
    def copies(self) -> float:
        return self.micros / self.copy_micros


def execute(command: list[str], deadline: Deadline, env: Mapping[str, str] | None = None) -> str:
    """Runs a program to its end, and returns what it printed."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=deadline.left() + 0.01, env=env
        )
    except subprocess.TimeoutExpired:
        deadline.left()
        raise
    except OSError as error:
        raise NoResultError(str(error)) from error
    if done.returncode:
        raise NoResultError(f"exit {done.returncode}: {last_line(done.stderr)}")
    return done.stdout


def layer_words(case: Case) -> list[str]:
    """The words that `bench` and `run` have in common."""
    words = ["batch", "--training"] if case.layer == "batch-training" else [case.layer]
    words += ["--layout", "nhwc"] if case.layout == "nhwc" else []
    words += ["--groups", str(case.groups)] if case.layer == "group" else []
    return words + (["--activation", "silu"] if case.silu else [])


def bench_words(case: Case) -> list[str]:
    words = [*layer_words(case), "--shape", case.shape_text, "--dtype", case.dtype]
    return words + _BLOCK_WORDS.get(case.block, "").split() + ["--backward"] * case.backward


@dataclass(frozen=True)
class Gpunorm:
    path: Path
    device: str
    rounds: int

    def command(self, *words: str) -> list[str]:
        return [str(self.path), *words, "--device", self.device]

    def bench(self, case: Case, deadline: Deadline, *options: str) -> list[Row]:
        """A row for each strategy, with Auto's first."""
        words = ["bench", *bench_words(case), "--json", "--rounds", str(self.rounds), *options]
        lines = map(json.loads, execute(self.command(*words), deadline).splitlines())
        return [Row(*(line[field.name] for field in fields(Row))) for line in lines]

    def describe(self, deadline: Deadline) -> tuple[str, bool]:
        """The name of the device, and whether it is a hardware GPU."""
        name = self.bench(Case("probe", "rms", (1, 16)), deadline)[0].device
        listed = execute([str(self.path), "devices"], deadline).splitlines()
        automatic = next(line for line in listed if line.startswith("auto"))
        return name, self.device == "gpu" and name in automatic
