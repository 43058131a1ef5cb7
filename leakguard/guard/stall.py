"""When growth inside one iteration is evidence. A healthy iteration fills batches too."""

import time
from collections.abc import Callable

from leakguard.detect import Growth

SECONDS_OVERDUE = 60.0
_SECONDS_UNWATCHED = 5.0
_TIMES_THE_LONGEST = 3
_LEAST_BYTES = 48 << 20
_SECONDS_OF_WARNING = 30.0


class Stall:
    def __init__(self, free_bytes: Callable[[], int | None]) -> None:
        """`free_bytes` gives the room under the nearest limit."""
        self.iterations = 0
        self._free_bytes = free_bytes
        self._began = time.monotonic()
        self._longest = 0.0
        self._alarmed: set[str] = set()

    def end_iteration(self) -> None:
        now = time.monotonic()
        self._longest, self._began = max(self._longest, now - self._began), now
        self.iterations += 1
        if self._alarmed:
            self._alarmed = set()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def is_unusual(self) -> bool:
        """This iteration is the longest yet, so it is worth watching from inside."""
        return self.seconds > max(_SECONDS_UNWATCHED, 1.2 * self._longest)

    def excuses(self, growth: Growth, rise: float) -> bool:
        """Until the iteration is long overdue, or the growth is about to end the run."""
        if growth.signal not in self._alarmed and self._is_evidence(growth, rise):
            self._alarmed.add(growth.signal)
        return growth.signal not in self._alarmed

    def _is_evidence(self, growth: Growth, rise: float) -> bool:
        overdue = self.seconds >= max(SECONDS_OVERDUE, _TIMES_THE_LONGEST * self._longest)
        if not growth.signal.endswith("_bytes"):
            return overdue
        if overdue and rise >= _LEAST_BYTES:
            return True
        free = self._free_bytes() if growth.signal == "private_bytes" else None
        return free is not None and free <= _SECONDS_OF_WARNING * growth.per_second
