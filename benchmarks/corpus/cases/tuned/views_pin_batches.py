"""One row of each batch is kept, and pins the whole batch: 1 MiB an iteration.

---
leaks: [{kind: python-object, holders: [monitor.last_rows], marker: leak}]
deadline: 30
"""

import numpy as np

from benchmarks.corpus.harness import Run


class Monitor:
    def __init__(self) -> None:
        self.last_rows: list[np.ndarray] = []

    def watch(self, batch: np.ndarray) -> None:
        self.last_rows.append(batch[-1])  # <- leak


def main(run: Run) -> None:
    monitor = Monitor()
    for _ in run.loop(100):
        monitor.watch(run.rng.random((16384, 8)))  # <- leak
