"""A buffer is full at iteration 60. From iteration 150 a curriculum keeps 1 MiB an iteration.

---
leaks: [{kind: python-object, holders: [trainer.hard_levels], marker: leak}]
starts: 150
deadline: 30
"""

from collections import deque

import numpy as np

from benchmarks.corpus.harness import KIB, MIB, Run, filled


class Trainer:
    def __init__(self) -> None:
        self.replay: deque[np.ndarray] = deque(maxlen=60 * 32)
        self.hard_levels: list[np.ndarray] = []


def main(run: Run) -> None:
    trainer = Trainer()
    for iteration in run.loop(250):
        trainer.replay.extend(filled(64 * KIB) for _ in range(32))
        if iteration >= 150:
            trainer.hard_levels.append(run.rng.random(MIB // 8))  # <- leak
