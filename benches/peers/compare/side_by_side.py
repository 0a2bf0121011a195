"""Times gpunorm and each peer on one case after another."""

import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from . import tensors
from .cases import Case
from .gpunorm import Gpunorm, Row, bench_words
from .outcome import Deadline, NoResultError, WrongError
from .peers import MANY_CALLS, Peer
from .process import Process
from .reference import TOLERANCE, Reference
from .slope import Slope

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
class _Contender:
    """Something that is known to be right, and whose timing is still to be filled in."""

    timing: Timing
    process: Process
    request: str
    most_calls: int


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
            self._processes, self._logs = {}, logs
            self._most_calls = {peer.name: peer.most_calls for peer in peers}
            for peer in peers:
                command = peer.command(self.gpunorm.device, self.threads)
                process = Process(command, self._folder, logs / f"{peer.name}.log")
                self._processes[peer.name] = process
                stack.callback(process.stop)
            self._workload: Case | None = None
            for case in cases:
                self._waiting: list[_Contender] = []
                result = self._on_cpu(case) if self.gpunorm.device == "cpu" else self._on_gpu(case)
                for timings in result.peers.values():
                    timings.sort(key=lambda timing: timing.micros or float("inf"))
                results.append(result)
                firsts = {"gpunorm": result.gpunorm} | {n: t[0] for n, t in result.peers.items()}
                cells = (f"{name} {cell(timing)}" for name, timing in firsts.items())
                print(f"{case}: {', '.join(cells)}", file=sys.stderr)
        return results

    def _deadline(self) -> Deadline:
        return Deadline(self.patience, self.budget)

    def _on_cpu(self, case: Case) -> Result:
        """All take turns, so that the machine's noise hits them alike."""
        result, copy = Result(case, Timing(), peers=self._theirs(case)), Timing()
        command = self.gpunorm.command("bench", *bench_words(case), "--serve")
        process = Process(command, self._folder, self._logs / "gpunorm.log")
        self._waiting.append(_Contender(result.gpunorm, process, "layer", MANY_CALLS))
        self._waiting.append(_Contender(copy, process, "copy", MANY_CALLS))
        try:
            self._take_turns()
        finally:
            process.stop()
        if result.gpunorm.micros and copy.micros:
            result.copy_micros = copy.micros
            result.strategies = [Row("cpu", "cpu", result.gpunorm.micros, copy.micros, "")]
        return result

    def _on_gpu(self, case: Case) -> Result:
        return replace(self._ours(case), peers=self._theirs(case))

    def _take_turns(self) -> None:
        slopes: dict[int, Slope] = {}
        for turn in range(self.gpunorm.rounds + 1):
            for index, own in enumerate(self._waiting):
                try:
                    if turn == 0:
                        slopes[index] = Slope(partial(self._seconds, own), own.most_calls)
                    elif index in slopes:
                        slopes[index].take_turn()
                        if turn == self.gpunorm.rounds:
                            own.timing.micros = slopes[index].micros()
                except NoResultError as fault:
                    own.timing.status, own.timing.detail = fault.status, str(fault)
                    slopes.pop(index, None)
                own.process.pause()
        self._waiting.clear()

    def _seconds(self, own: _Contender, calls: int) -> float:
        return float(own.process.ask(f"{own.request} {calls}", self._deadline()))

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
        if self._workload != (workload := replace(case, dtype="f32", layout="nchw")):
            self._workload, self._reference = workload, Reference(case)
        tensors.write_parameters(self._folder, case, self._reference.parameters)
        tensors.write_tensor(self._folder / tensors.INPUT, case, self._reference.values)
        if case.backward or case.block:
            tensors.write_tensor(self._folder / tensors.OTHER, case, self._reference.other)
        # Loading is mostly compiling, so the peers do it at once. Timing waits for all of them.
        with ThreadPoolExecutor() as pool:
            loads = {
                name: pool.submit(process.ask, f"load {case.to_words()}", self._deadline())
                for name, process in self._processes.items()
            }
        return {name: self._peer(name, load, case) for name, load in loads.items()}

    def _peer(self, name: str, load: Future[str], case: Case) -> list[Timing]:
        try:
            settings = load.result().split()
        except NoResultError as fault:
            return [Timing.of(fault)]
        timings = []
        for setting in settings:
            try:
                timings.append(self._setting(self._processes[name], setting, case))
            except NoResultError as fault:
                timings.append(Timing.of(fault, setting))
                continue
            process, request = self._processes[name], f"time {setting}"
            self._waiting.append(_Contender(timings[-1], process, request, self._most_calls[name]))
            process.pause()
            # A GPU has no room for every setting's graphs at once.
            if self.gpunorm.device != "cpu":
                self._take_turns()
        return timings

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
        return Timing("ok", detail, setting, error=error)


def cell(timing: Timing) -> str:
    if timing.micros is None:
        return timing.status
    return f"{timing.micros:.{2 if timing.micros < 10 else 1 if timing.micros < 100 else 0}f}"
