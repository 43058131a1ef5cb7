"""A few trials share an actor, and each reports a window of its latest returns.

---
leaks: []
ray: true
"""

import time
from collections import deque

import numpy as np
from ray import tune

from benchmarks.corpus.harness import MIB, Run, filled
from benchmarks.corpus.on_tune import experiment


class Bandit(tune.Trainable):
    def setup(self, config: dict) -> None:
        self.rng = np.random.default_rng(config["seed"])
        self.returns: deque[float] = deque(maxlen=100)
        self.weights = filled(config["mib"] * MIB)

    def reset_config(self, new_config: dict) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict:
        time.sleep(0.01)
        self.returns.extend(self.rng.random(10).tolist())
        return {"mean_return": float(np.mean(self.returns)), "returns": list(self.returns)}


def main(run: Run) -> None:
    grid = {"mib": tune.grid_search([4, 8, 16, 32, 48])}
    experiment(run, Bandit, config=grid, reuse_actors=True, stop={"training_iteration": 40})
