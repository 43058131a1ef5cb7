"""A list meant for each env is shared by the class, under a log that is flushed now and then.

---
leaks: [{kind: python-object, holders: [Maze.trajectories, env.trajectories], marker: leak}]
"""

from typing import ClassVar

import numpy as np

from benchmarks.corpus.harness import MIB, Run, filled


class Maze:
    trajectories: ClassVar[list[np.ndarray]] = []

    def play(self, rng: np.random.Generator) -> None:
        self.trajectories.append(rng.random((400, 128)))  # <- leak


def main(run: Run) -> None:
    unwritten = []
    for iteration in run.loop(260):
        env = Maze()
        env.play(run.rng)
        unwritten.append(filled(2 * MIB))
        if iteration % 12 == 0:
            unwritten.clear()
