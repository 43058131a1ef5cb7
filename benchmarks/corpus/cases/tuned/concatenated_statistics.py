"""A dict keeps its two keys while one of its arrays grows by 256 KiB an iteration.

---
leaks: [{kind: python-object, holders: [normalizer.data, normalizer.data.obs], marker: leak}]
"""

import numpy as np

from benchmarks.corpus.harness import Run


class Normalizer:
    def __init__(self) -> None:
        self.data = {"obs": np.empty((0, 64)), "mean": np.zeros(64)}

    def update(self, batch: np.ndarray) -> None:
        self.data["obs"] = np.concatenate([self.data["obs"], batch])  # <- leak
        self.data["mean"] = batch.mean(axis=0)


def main(run: Run) -> None:
    normalizer = Normalizer()
    for _ in run.loop(180):
        normalizer.update(run.rng.random((512, 64)))
