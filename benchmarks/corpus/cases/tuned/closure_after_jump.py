"""A novelty bonus remembers every state in its closure, and a data set is loaded once.

---
leaks:
  - {kind: python-object, holders: ["bonus*visited", "bonus.__closure__*"], marker: leak}
"""

from collections.abc import Callable

import numpy as np

from benchmarks.corpus.harness import MIB, Run, filled


def make_bonus() -> Callable[[np.ndarray], float]:
    visited: set[bytes] = set()

    def bonus(state: np.ndarray) -> float:
        before = len(visited)
        visited.add(state.tobytes())  # <- leak
        return float(len(visited) > before)

    return bonus


def main(run: Run) -> None:
    bonus = make_bonus()
    demonstrations = []
    for iteration in run.loop(200):
        if iteration == 25:
            demonstrations.append(filled(120 * MIB))
        for _ in range(100):
            bonus(run.rng.random(512))
