"""A deque of transitions fills for two thirds of the run, and is then full.

---
leaks: []
bounded: true
mib_when_full: 165
"""

from collections import deque

import numpy as np

from benchmarks.corpus.harness import KIB, Run, filled


def main(run: Run) -> None:
    replay: deque[tuple[np.ndarray, int, float]] = deque(maxlen=10_240)
    for _ in run.loop(240):
        for _ in range(64):
            replay.append((filled(16 * KIB), int(run.rng.integers(4)), run.rng.random()))
