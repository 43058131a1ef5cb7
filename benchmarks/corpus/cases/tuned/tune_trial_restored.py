"""A trial fails once, and Tune restores it in a new process from a checkpoint of 30 MiB.

---
leaks: []
ray: true
"""

import time
from pathlib import Path

import numpy as np
from ray import tune

from benchmarks.corpus.harness import MIB, Run, filled
from benchmarks.corpus.on_tune import experiment


class Bandit(tune.Trainable):
    def setup(self, config: dict) -> None:
        self.rng = np.random.default_rng(config["seed"])
        self.weights = filled(30 * MIB)
        self.restored = False

    def step(self) -> dict:
        time.sleep(0.02)
        if self.iteration == 55 and not self.restored:
            raise ConnectionError("the simulator went away")
        return {"mean_return": self.rng.random()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        np.save(Path(checkpoint_dir, "weights.npy"), self.weights)

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.weights = np.load(Path(checkpoint_dir, "weights.npy"))
        self.restored = True


def main(run: Run) -> None:
    checkpoints = tune.CheckpointConfig(num_to_keep=1, checkpoint_frequency=50)
    stop = {"training_iteration": 130}
    experiment(run, Bandit, checkpoint_config=checkpoints, max_failures=1, stop=stop)
