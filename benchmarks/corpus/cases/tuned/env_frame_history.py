"""A wrapped env keeps every frame: 1 MiB an iteration.

---
leaks: [{kind: python-object, holders: [unwrapped.history, env.env.history], marker: leak}]
deadline: 30
"""

from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.corpus.harness import Run


class Camera(gym.Env):
    def __init__(self) -> None:
        self.history: list[np.ndarray] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return np.zeros((128, 128), np.uint8), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        frame = self.np_random.integers(255, size=(128, 128), dtype=np.uint8)  # <- leak
        self.history.append(frame)  # <- leak
        return frame, 0.0, False, False, {}


def main(run: Run) -> None:
    env = gym.wrappers.TimeLimit(Camera(), 50)
    env.reset(seed=run.seed)
    for _ in run.loop(100):
        for _ in range(64):
            if env.step(0)[3]:
                env.reset()
