"""The time and memory that a check may use."""

import gc
import time

import psutil

from leakguard.probes.process import read_memory
from leakguard.report.units import size

_MOST_BYTES = 2 << 30
_SECONDS_BETWEEN_READINGS = 0.02


class Budget:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._started = self._next_reading = 0.0
        self._bytes = self._base = 0
        self._is_full = False

    def start(self) -> None:
        """Once the subject is built, which the check cannot make any quicker."""
        gc.collect()  # Earlier tests' garbage, if freed midway, would offset a leak.
        self._started = self._next_reading = time.monotonic()
        # A fast leak in a fast env would fill the machine long before the time is up.
        self._bytes = min(_MOST_BYTES, psutil.virtual_memory().available // 2)
        self._base = read_memory().private_bytes or 0

    @property
    def seconds_used(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        return self._seconds - self.seconds_used

    def is_spent(self) -> bool:
        """Cheap enough to ask at every step of an env."""
        now = time.monotonic()
        if now >= self._next_reading:
            self._next_reading = now + _SECONDS_BETWEEN_READINGS
            self._is_full |= (read_memory().private_bytes or 0) - self._base > self._bytes
        return self._is_full or now - self._started >= self._seconds

    def explain(self, doubt: str, otherwise: str = "") -> str:
        """The doubt, with what ended the check and what to do about it."""
        if self._is_full:
            return (
                f"the check stopped once memory had grown by {size(self._bytes)}, to spare the "
                "machine; look for something large that each step or reset keeps"
            )
        return f"{doubt}; allow more than seconds={self._seconds:g}{otherwise}"
