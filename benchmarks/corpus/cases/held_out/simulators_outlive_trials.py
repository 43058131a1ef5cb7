"""Each trial starts a simulator through a launcher, and never ends it.

---
leaks: [{kind: process, holders: [subprocess sleep]}]
ray: true
"""

import subprocess

from ray import tune

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_tune import experiment


class Driving(tune.Trainable):
    def setup(self, config: dict) -> None:
        # It ends by itself, so that the case leaves nothing for long.
        self.simulator = subprocess.Popen("setsid sleep 40 &", shell=True)

    def step(self) -> dict:
        return {"alive": self.simulator.poll() is None}


def main(run: Run) -> None:
    experiment(run, Driving, stop={"training_iteration": 3}, num_samples=3)
