"""Every tenth iteration adds a video of 6 MiB to a list.

---
leaks: [{kind: python-object, holders: [evaluator.videos], marker: leak}]
"""

import numpy as np

from benchmarks.corpus.harness import Run


class Evaluator:
    def __init__(self) -> None:
        self.videos: list[np.ndarray] = []

    def evaluate(self, rng: np.random.Generator) -> None:
        self.videos.append(rng.integers(255, size=(128, 128, 128, 3), dtype=np.uint8))  # <- leak


def main(run: Run) -> None:
    evaluator = Evaluator()
    for iteration in run.loop(300):
        if iteration % 10 == 0:
            evaluator.evaluate(run.rng)
