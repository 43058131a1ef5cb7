"""A sampler queues five batches for every three that the learner takes: 1 MiB an iteration.

---
leaks: [{kind: python-object, holders: [learner.inbox, learner.inbox.queue], marker: leak}]
deadline: 30
"""

import queue

import numpy as np

from benchmarks.corpus.harness import Run


class Learner:
    def __init__(self) -> None:
        self.inbox: queue.Queue[dict[str, np.ndarray]] = queue.Queue()

    def update(self) -> None:
        self.inbox.get()["obs"].mean()


def main(run: Run) -> None:
    learner = Learner()
    for _ in run.loop(100):
        for _ in range(5):
            learner.inbox.put({"obs": run.rng.random((256, 256))})  # <- leak
        for _ in range(3):
            learner.update()
