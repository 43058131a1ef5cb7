"""Rows that pin their batches are kept in a deque with a maxlen, which is still filling.

---
leaks: []
bounded: true
mib_when_full: 250
"""

from collections import deque

import numpy as np

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    last_rows: deque[np.ndarray] = deque(maxlen=250)
    for _ in run.loop(150):
        last_rows.append(run.rng.random((16384, 8))[-1])
