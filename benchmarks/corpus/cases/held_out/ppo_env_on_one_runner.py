"""Under PPO, the env of the second of two runners keeps its frames: 1 MiB an iteration.

---
leaks:
  - {kind: python-object, holders: ["env*.frames"], marker: leak, process: "env_runner:2"}
deadline: 30
ray: true
"""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from benchmarks.corpus.harness import MIB, Run
from benchmarks.corpus.on_rllib import STEPS, finish, small_ppo


class RecordingCartPole(CartPoleEnv):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.recording = config.worker_index == 2
        self.frames: list[np.ndarray] = []

    def step(self, action: int) -> tuple:
        if self.recording:
            self.frames.append(np.ones(2 * MIB // STEPS, np.uint8))  # <- leak
        return super().step(action)


def main(run: Run) -> None:
    finish(run, small_ppo().environment(RecordingCartPole).env_runners(num_env_runners=2), 50)
