"""A level generator is cached by a seed that never repeats: 512 KiB an iteration.

---
leaks: [{kind: python-object, holders: ["build_level*"], marker: leak}]
"""

import functools

import numpy as np

from benchmarks.corpus.harness import Run


@functools.cache
def build_level(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random((128, 128))  # <- leak


def main(run: Run) -> None:
    for _ in run.loop(150):
        for _ in range(4):
            build_level(int(run.rng.integers(1 << 60)))  # <- leak
