"""The first iteration takes over a minute, and gathers 100 MiB of observations.

---
ray: true
"""

import time

import gymnasium as gym
import numpy as np

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import finish, small_ppo


class Camera(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (8192,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config: dict) -> None:
        self.ends_at: float | None = None

    def reset(self, **options: object) -> tuple:
        return np.ones(8192, np.float32), {}

    def step(self, action: int) -> tuple:
        time.sleep(0.02)
        self.ends_at = self.ends_at or time.monotonic() + 85  # Only so that the case ends.
        return np.ones(8192, np.float32), 0.0, False, time.monotonic() > self.ends_at, {}


def main(run: Run) -> None:
    config = small_ppo().environment(Camera)
    config.training(train_batch_size_per_learner=3400, minibatch_size=1700)
    finish(run, config, 1)
