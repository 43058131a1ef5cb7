"""A trial reports all its returns so far, in every result.

---
leaks: [{kind: result, holders: [episode_returns]}]
ray: true
"""

import time

import numpy as np
from ray import tune

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_tune import experiment


class Bandit(tune.Trainable):
    def setup(self, config: dict) -> None:
        self.rng = np.random.default_rng(config["seed"])
        self.episode_returns: list[float] = []

    def step(self) -> dict:
        time.sleep(0.02)
        self.episode_returns += self.rng.random(200).tolist()
        return {"mean_return": self.rng.random(), "episode_returns": list(self.episode_returns)}


def main(run: Run) -> None:
    experiment(run, Bandit, stop={"training_iteration": 90})
