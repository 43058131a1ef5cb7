"""A preallocated array's pages are touched one by one.

---
leaks: []
bounded: true
mib_when_full: 400
"""

import numpy as np

from benchmarks.corpus.harness import Run


class ReplayBuffer:
    def __init__(self, capacity: int) -> None:
        self.observations = np.zeros((capacity, 128, 128), np.uint8)
        self.position = 0

    def add(self, observation: np.ndarray) -> None:
        self.observations[self.position] = observation
        self.position = (self.position + 1) % len(self.observations)


def main(run: Run) -> None:
    replay = ReplayBuffer(25_600)
    for _ in run.loop(180):
        for _ in range(64):
            replay.add(np.full((128, 128), run.rng.integers(1, 255), np.uint8))
