"""A replay buffer appends to a list until it reaches its capacity, and then overwrites.

---
leaks: []
bounded: true
mib_when_full: 150
"""

import numpy as np

from benchmarks.corpus.harness import KIB, Run, filled


class ReplayBuffer:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.storage: list[np.ndarray] = []
        self.position = 0

    def add(self, transition: np.ndarray) -> None:
        if len(self.storage) < self.capacity:
            self.storage.append(transition)
        else:
            self.storage[self.position] = transition
        self.position = (self.position + 1) % self.capacity


def main(run: Run) -> None:
    replay = ReplayBuffer(9600)
    for _ in run.loop(240):
        for _ in range(64):
            replay.add(filled(16 * KIB))
