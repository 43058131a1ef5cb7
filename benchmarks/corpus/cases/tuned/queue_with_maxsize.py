"""A queue fills faster than it drains, towards its maxsize.

---
leaks: []
bounded: true
mib_when_full: 200
"""

import queue

import numpy as np

from benchmarks.corpus.harness import KIB, Run, filled


def main(run: Run) -> None:
    inbox: queue.Queue[np.ndarray] = queue.Queue(maxsize=400)
    for _ in run.loop(150):
        for _ in range(5):
            if not inbox.full():
                inbox.put(filled(512 * KIB))
        for _ in range(3):
            inbox.get()
