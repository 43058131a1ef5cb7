"""Tens of thousands of small tasks, of which the GCS keeps records by design.

---
ray: true
"""

import ray

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_ray import cluster, rounds


@ray.remote
def square(number: int) -> int:
    return number * number


def main(run: Run) -> None:
    with cluster(run):
        for _ in rounds(run, 90):
            ray.get([square.remote(number) for number in range(50)])
