"""Each trial reserves a slot for its helpers in a placement group, and never removes it.

---
leaks: [{kind: process, holders: [placement group]}]
ray: true
"""

import ray
from ray.util.placement_group import placement_group

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_tune import experiment


def train(config: dict) -> dict:
    ray.get(placement_group([{"memory": 1 << 20}]).ready())
    return {"score": 1}


def main(run: Run) -> None:
    experiment(run, train, num_samples=2)
