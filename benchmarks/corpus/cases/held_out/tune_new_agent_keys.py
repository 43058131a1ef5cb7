"""Each iteration's agents have new ids, which become new metric keys that the driver keeps.

---
leaks: [{kind: result, holders: ["agent_returns*"]}]
ray: true
"""

import time

import numpy as np
from ray import tune

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_tune import experiment


class League(tune.Trainable):
    def setup(self, config: dict) -> None:
        self.rng = np.random.default_rng(config["seed"])
        self.returns: dict[str, float] = {}

    def step(self) -> dict:
        time.sleep(0.02)
        for _ in range(6):
            self.returns[f"agent_{len(self.returns)}"] = self.rng.random()
        return {"mean_return": self.rng.random(), "agent_returns": dict(self.returns)}


def main(run: Run) -> None:
    experiment(run, League, stop={"training_iteration": 80})
