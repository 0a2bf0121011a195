"""Talks to a peer's process, so that a crash or a hang costs only one case.

A request is a line. The reply is a line that starts with `ok`, `unsupported` or `failed`.

    load CASE            read the input files; reply with the names of the settings to try
    check SETTING        write one call's result to the output file; reply with version and device
    time SETTING CALLS   reply with the seconds that so many calls took, until the last was done
"""

import contextlib
import os
import select
import signal
import subprocess
from pathlib import Path

from .outcome import Deadline, MissingError, NoResultError, UnsupportedError, last_line

_ERRORS = {error.status: error for error in (UnsupportedError, MissingError)}


class Process:
    def __init__(self, command: list[str], folder: Path, log: Path) -> None:
        self._command, self._folder, self._log = command, folder, log
        self._child: subprocess.Popen[str] | None = None
        self._missing = ""
        log.write_text("")

    def _start(self) -> subprocess.Popen[str]:
        if self._missing:
            raise MissingError(self._missing)
        if not Path(self._command[0]).exists():
            raise MissingError("its crate is not built")
        with self._log.open("a") as log:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                text=True,
                start_new_session=True,
            )

    def ask(self, request: str, deadline: Deadline) -> str:
        deadline.left()
        child = self._child = self._child or self._start()
        assert child.stdin and child.stdout
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            os.write(child.stdin.fileno(), f"{request}\n".encode())
        try:
            while not select.select([child.stdout], [], [], deadline.left())[0]:
                pass
        except NoResultError:
            self.stop()
            raise
        status, _, reply = child.stdout.readline().strip().partition(" ")
        if status == "ok":
            return reply
        if status in ("", MissingError.status):
            self.stop()
            self._missing = reply
        if not status:
            said = last_line(self._log.read_text(errors="replace"))
            reply = f"its process ended with status {child.returncode}: {said}"
        raise _ERRORS.get(status, NoResultError)(reply)

    @property
    def running(self) -> bool:
        return self._child is not None

    def _signal(self, number: int) -> None:
        # The whole group, since torch.compile keeps a pool of compilers.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._child:
                os.killpg(self._child.pid, number)

    def pause(self) -> None:
        """Until the next request, so that threads that spin take nothing from another's turn."""
        self._signal(signal.SIGSTOP)

    def stop(self) -> None:
        if self._child:
            self._signal(signal.SIGKILL)
            self._child.communicate()
        self._child = None
