"""The driver keeps 300 per-layer metrics for each finished trial of a function's grid search.

---
leaks: [{kind: tune-driver}]
ray: true
"""

import numpy as np
from ray import tune

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_tune import experiment


def objective(config: dict) -> None:
    rng = np.random.default_rng([config["seed"], config["width"]])
    layers = {f"layer_{n}": {"mean": rng.random(), "std": rng.random()} for n in range(150)}
    tune.report({"loss": rng.random(), "gradients": layers})


def main(run: Run) -> None:
    grid = {"width": tune.grid_search(list(range(50)))}
    experiment(run, objective, mode="observe", config=grid, reuse_actors=True)
