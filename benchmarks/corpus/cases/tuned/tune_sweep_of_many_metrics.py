"""The driver keeps the history of 150 metrics for each finished trial.

---
leaks: [{kind: tune-driver}]
ray: true
"""

import numpy as np
from ray import tune

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_tune import experiment


class Trivial(tune.Trainable):
    def step(self) -> dict:
        rng = np.random.default_rng([self.config["seed"], self.iteration])
        return {f"metric_{index}": rng.random() for index in range(150)}

    def reset_config(self, new_config: dict) -> bool:
        return True


def main(run: Run) -> None:
    stop = {"training_iteration": 2}
    experiment(run, Trivial, mode="observe", num_samples=60, reuse_actors=True, stop=stop)
