"""A deque would hold 4 GiB when full, in a process that may have 1 GiB.

---
leaks: []
bounded: true
mib_when_full: 4096
fits: false
"""

from collections import deque

import numpy as np

from benchmarks.corpus.harness import KIB, Run, filled


def main(run: Run) -> None:
    replay: deque[np.ndarray] = deque(maxlen=65_536)
    for _ in run.loop(120, process_memory_limit="1GiB"):
        replay.extend(filled(64 * KIB) for _ in range(16))
