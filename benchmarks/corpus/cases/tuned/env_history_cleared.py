"""An env keeps the frames of its current episode, whose length varies, and drops them on reset.

---
leaks: []
"""

import numpy as np

from benchmarks.corpus.harness import KIB, Run, filled


class Camera:
    def __init__(self) -> None:
        self.history: list[np.ndarray] = []

    def reset(self) -> None:
        self.history.clear()

    def step(self) -> None:
        self.history.append(filled(16 * KIB))


def main(run: Run) -> None:
    env = Camera()
    horizon = 300
    for _ in run.loop(250):
        for _ in range(64):
            env.step()
            if len(env.history) >= horizon:
                env.reset()
                horizon = run.rng.integers(100, 600)
