"""On the old stack, a callback keeps a heat map for each step: 1 MiB an iteration.

---
leaks: [{kind: python-object, holders: [heat_maps], marker: leak}]
deadline: 30
ray: true
"""

from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback

from benchmarks.corpus.harness import MIB, Run
from benchmarks.corpus.on_rllib import STEPS, finish, small_ppo


class HeatMaps(RLlibCallback):
    def __init__(self) -> None:
        super().__init__()
        self.heat_maps: list[np.ndarray] = []

    def on_episode_step(self, **kwargs: Any) -> None:
        self.heat_maps.append(np.ones(MIB // STEPS, np.uint8))  # <- leak


def main(run: Run) -> None:
    finish(run, small_ppo(old_stack=True), 60, HeatMaps)
