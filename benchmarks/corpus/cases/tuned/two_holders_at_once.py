"""A league keeps every snapshot, and a logger every message: two leaks of unlike size.

---
leaks:
  - {kind: python-object, holders: [league.snapshots], marker: snapshots}
  - {kind: python-object, holders: [logger.messages], marker: messages}
deadline: 30
"""

import numpy as np

from benchmarks.corpus.harness import MIB, Run


class League:
    def __init__(self) -> None:
        self.snapshots: dict[int, np.ndarray] = {}

    def add(self, version: int, weights: np.ndarray) -> None:
        self.snapshots[version] = weights.copy()  # <- snapshots


class Logger:
    def __init__(self) -> None:
        self.messages: list[str] = []

    def log(self, step: int) -> None:
        self.messages.append(f"step {step:>8000}")  # <- messages


def main(run: Run) -> None:
    league, logger = League(), Logger()
    weights = run.rng.random(MIB // 8)
    for iteration in run.loop(120):
        league.add(iteration, weights)
        for step in range(64):
            logger.log(step)
