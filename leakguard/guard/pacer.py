"""Keeps the cost of sampling small in a loop that steps thousands of times a second."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

FREE_STEPS = 512
_IDLE_PER_BUSY = 200


class Pacer:
    def __init__(self) -> None:
        self._steps = 0
        self._cost = 0.0
        self._next = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._next

    def run(self, step: Callable[[], T]) -> T:
        started = time.monotonic()
        try:
            return step()
        finally:
            ended = time.monotonic()
            # The lesser of two, so that one look at the heap does not stop the sampling.
            cost, self._cost = min(ended - started, self._cost), ended - started
            self._steps += 1
            if self._steps >= FREE_STEPS:
                self._next = ended + min(_IDLE_PER_BUSY * cost, 5.0)
