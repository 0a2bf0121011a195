"""Times gpunorm and each peer on one case after another."""

import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from . import tensors
from .cases import Case
from .gpunorm import Gpunorm, Row
from .outcome import Deadline, NoResultError, WrongError
from .peers import Peer
from .process import Process
from .reference import TOLERANCE, Reference
from .slope import micros_per_call

ROTATION_MB = 400


@dataclass
class Timing:
    status: str = "ok"
    detail: str = ""
    """What ran, or why nothing did."""
    setting: str = ""
    micros: float | None = None
    error: float | None = None

    @staticmethod
    def of(fault: NoResultError, setting: str = "") -> "Timing":
        return Timing(fault.status, str(fault), setting)


@dataclass
class Result:
    case: Case
    gpunorm: Timing
    copy_micros: float | None = None
    """Timed beside `gpunorm`, with the same reuse of buffers."""
    strategies: list[Row] = field(default_factory=list)
    """Rotated past the cache on a hardware GPU."""
    peers: dict[str, list[Timing]] = field(default_factory=dict)
    """Each setting that was tried, with the fastest correct one first."""


@dataclass
class Comparison:
    gpunorm: Gpunorm
    hardware: bool
    threads: int
    budget: Deadline
    patience: float

    def run(self, cases: list[Case], peers: list[Peer], logs: Path) -> list[Result]:
        results = []
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._processes = {}
            for peer in peers:
                command = peer.command(self.gpunorm.device, self.threads)
                process = Process(command, self._folder, logs / f"{peer.name}.log")
                self._processes[peer.name] = process
                stack.callback(process.stop)
            self._workload = ""
            for case in cases:
                result = self._ours(case)
                result.peers = self._theirs(case)
                results.append(result)
                firsts = {"gpunorm": result.gpunorm} | {n: t[0] for n, t in result.peers.items()}
                cells = (f"{name} {cell(timing)}" for name, timing in firsts.items())
                print(f"{case}: {', '.join(cells)}", file=sys.stderr)
        return results

    def _deadline(self) -> Deadline:
        return Deadline(self.patience, self.budget)

    def _ours(self, case: Case) -> Result:
        rotation = ("--rotate", str(ROTATION_MB if self.hardware else 0))
        try:
            rows = self.gpunorm.bench(case, self._deadline(), *rotation)
            auto = rows[0]
            # Peers reuse their buffers, so the figure that is set against theirs does too.
            if self.hardware and 2 * case.size < ROTATION_MB * 1e6:
                options = ("--rotate", "0", "--strategy", "auto")
                auto = self.gpunorm.bench(case, self._deadline(), *options)[0]
        except NoResultError as fault:
            return Result(case, Timing.of(fault))
        timing = Timing(detail=auto.device, setting=auto.strategy, micros=auto.micros)
        return Result(case, timing, auto.copy_micros, rows)

    def _theirs(self, case: Case) -> dict[str, list[Timing]]:
        try:
            self.budget.left()
        except NoResultError as fault:
            return {name: [Timing.of(fault)] for name in self._processes}
        if self._workload != case.name:
            self._workload, self._reference = case.name, Reference(case)
        tensors.write_inputs(self._folder, case, self._reference.values, self._reference.parameters)
        # Loading is mostly compiling, so the peers do it at once. Timing waits for all of them.
        with ThreadPoolExecutor() as pool:
            loads = {
                name: pool.submit(process.ask, f"load {case.to_words()}", self._deadline())
                for name, process in self._processes.items()
            }
        return {name: self._peer(self._processes[name], load, case) for name, load in loads.items()}

    def _peer(self, process: Process, load: Future[str], case: Case) -> list[Timing]:
        try:
            settings = load.result().split()
        except NoResultError as fault:
            return [Timing.of(fault)]
        timings = []
        for setting in settings:
            try:
                timings.append(self._setting(process, setting, case))
            except NoResultError as fault:
                timings.append(Timing.of(fault, setting))
        return sorted(timings, key=lambda timing: timing.micros or float("inf"))

    def _setting(self, process: Process, setting: str, case: Case) -> Timing:
        deadline = self._deadline()
        if not process.running:
            process.ask(f"load {case.to_words()}", deadline)
        (self._folder / tensors.OUTPUT).unlink(missing_ok=True)
        detail = process.ask(f"check {setting}", deadline)
        try:
            error = self._reference.error(tensors.map_output(self._folder, case))
        except (OSError, ValueError) as fault:
            raise WrongError(f"its output cannot be read: {fault}") from fault
        if not error <= TOLERANCE[case.dtype]:
            raise WrongError(f"off by {error:.2g}")
        micros = micros_per_call(
            lambda calls: float(process.ask(f"time {setting} {calls}", deadline)),
            self.gpunorm.rounds,
        )
        return Timing("ok", detail, setting, micros, error)


def cell(timing: Timing) -> str:
    if timing.micros is None:
        return timing.status
    return f"{timing.micros:.{1 if timing.micros < 100 else 0}f}"
