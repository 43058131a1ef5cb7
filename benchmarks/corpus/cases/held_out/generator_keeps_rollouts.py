"""A rollout generator never empties its local list: 1 MiB an iteration.

---
leaks: [{kind: python-object, holders: [observations], marker: leak}]
deadline: 30
"""

from collections.abc import Iterator

import numpy as np

from benchmarks.corpus.harness import Run


def rollouts(rng: np.random.Generator) -> Iterator[np.ndarray]:
    observations = []
    while True:
        for _ in range(32):
            observations.append(rng.random((64, 64)))  # <- leak
        yield np.stack(observations[-32:])


def main(run: Run) -> None:
    sampler = rollouts(run.rng)
    for _ in run.loop(100):
        next(sampler).mean()
