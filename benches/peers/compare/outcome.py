"""Why a measurement has no figure, and the clock that limits a run."""

import time


class NoResultError(Exception):
    status = "failed"


class UnsupportedError(NoResultError):
    status = "unsupported"


class MissingError(NoResultError):
    status = "missing"


class WrongError(NoResultError):
    status = "wrong"


class TooSlowError(NoResultError):
    status = "timed out"


class NotReachedError(NoResultError):
    status = "not reached"


class Deadline:
    """Ends with its own seconds or with the deadline it is part of, whichever is first."""

    def __init__(self, seconds: float, whole: "Deadline | None" = None) -> None:
        self._seconds, self._end, self._whole = seconds, time.monotonic() + seconds, whole

    def left(self) -> float:
        """The seconds that remain. Raises if there are none."""
        own = self._end - time.monotonic()
        if self._whole is None:
            if own <= 0:
                raise NotReachedError("the time budget ran out")
            return own
        whole = self._whole.left()
        if own <= 0:
            raise TooSlowError(f"no result in {self._seconds:g} s")
        return min(own, whole)


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no message"])[-1][:300]
