"""Spaces out a reading that is too slow for every step."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_IDLE_PER_BUSY = 300
_LONGEST_WAIT = 60.0


class Pace:
    """Lets a reading take about 0.3% of the time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._cost = 0.0
        self._next = clock()

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._next

    def take(self, reading: Callable[[], T]) -> T:
        started = self._clock()
        value = reading()
        ended = self._clock()
        # The lesser of two, so that a slow start or one stall does not stop the readings.
        cost, self._cost = min(ended - started, self._cost), ended - started
        self._next = ended + min(_IDLE_PER_BUSY * cost, _LONGEST_WAIT)
        return value
