"""What a case is given: a seed, and a loop or settings with the guard attached."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

import leakguard
from benchmarks.corpus.outcome import ReportLog
from benchmarks.corpus.raw import RawMemory

KIB = 1 << 10
MIB = 1 << 20


def filled(size: int) -> np.ndarray:
    """An array of `size` bytes. Unlike `np.zeros`, it touches its pages."""
    return np.ones(size, np.uint8)


class Run:
    def __init__(self, seed: int, folder: Path, raw: RawMemory | None = None) -> None:
        """With `raw`, the case runs with no guard at all."""
        self.seed = seed
        self.folder = folder
        self.rng = np.random.default_rng(seed)
        self.guarded = raw is None
        self._raw = raw
        self._iteration = 0

    def settings(self, **settings: Any) -> dict[str, Any]:
        recording = {"output_dir": self.folder / "records", "on_finding": ReportLog(self.folder)}
        return recording | settings

    def tick(self) -> None:
        self._iteration += 1
        if self._raw is not None:
            self._raw.read(self._iteration)

    def loop(self, iterations: int, pause: float = 0.02, **settings: Any) -> Iterator[int]:
        """Count from 1, stepping a guard after each iteration.

        A paused loop stands for training: it waits, and handles a batch of a seeded size, so
        that no case has a heap quieter than a real one.
        """
        log = ReportLog(self.folder)
        settings = self.settings(on_finding=lambda found: log(found, self._iteration), **settings)
        with leakguard.Guard(**settings) if self.guarded else nullcontext() as guard:
            for iteration in range(1, iterations + 1):
                yield iteration
                if pause:
                    self.rng.random(self.rng.integers(4_000, 40_000)).cumsum()
                    time.sleep(pause)
                self.tick()
                if guard is not None:
                    guard.step()
