"""Keeps the cost of sampling small in a loop that steps thousands of times a second."""

import threading
import time
from collections.abc import Callable

FREE_STEPS = 320
_SAMPLES_A_DOUBLING = 64
_IDLE_PER_BUSY = 200


class Pacer:
    """Every step is sampled at first. Later ones are sampled as often as 0.5% of the time allows,
    and in any case a few dozen times while the count of steps doubles."""

    def __init__(self, sample: Callable[[], object], sparing: bool = False) -> None:
        """`sparing` is for steps that are others' iterations: it takes a tenth of that time."""
        self._free_steps = 0 if sparing else FREE_STEPS
        self._idle_per_busy = _IDLE_PER_BUSY * (10 if sparing else 1)
        self.steps = 0
        self._sample = sample
        self._sampling = threading.Lock()
        self._cost = 0.0
        self._next_step = 0.0
        self._next_time = 0.0

    def step(self) -> None:
        self.steps += 1
        started = time.monotonic()
        if self.steps < self._next_step and started < self._next_time:
            return
        # A second thread's sample could reach the judge out of order.
        if not self._sampling.acquire(blocking=False):
            return
        try:
            self._sample()
        finally:
            self._sampling.release()
        ended = time.monotonic()
        # The lesser of two, so that one look at the heap does not stop the sampling.
        cost, self._cost = min(ended - started, self._cost), ended - started
        if self.steps >= self._free_steps:
            self._next_step = self.steps * 2 ** (1 / _SAMPLES_A_DOUBLING)
            self._next_time = ended + min(self._idle_per_busy * cost, 5.0)
