"""A level generator's cache fills towards its maxsize.

---
leaks: []
bounded: true
mib_when_full: 128
"""

import functools

import numpy as np

from benchmarks.corpus.harness import Run


@functools.lru_cache(maxsize=1024)
def build_level(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random((128, 128))


def main(run: Run) -> None:
    for _ in run.loop(180):
        for _ in range(4):
            build_level(int(run.rng.integers(1 << 60)))
