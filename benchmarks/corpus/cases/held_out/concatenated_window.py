"""An array is extended each iteration and cut back to its last rows.

---
leaks: []
"""

import numpy as np

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    recent = np.empty((0, 64))
    for _ in run.loop(250):
        recent = np.concatenate([recent, run.rng.random((run.rng.integers(400, 600), 64))])[-8000:]
