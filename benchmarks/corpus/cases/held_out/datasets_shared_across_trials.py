"""In a reused actor, trials share a cache of ten datasets.

---
ray: true
"""

from benchmarks.corpus.harness import MIB, Run, filled
from benchmarks.corpus.on_tune import experiment

DATASETS: dict = {}


def train(config: dict) -> dict:
    from ray import tune

    name = tune.get_context().get_trial_id()[-1]
    DATASETS[name] = filled(2 * MIB)
    return {"size": len(DATASETS[name])}


def main(run: Run) -> None:
    experiment(run, train, num_samples=60, reuse_actors=True)
