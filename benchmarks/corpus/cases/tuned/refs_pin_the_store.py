"""The driver keeps the ref of every batch that it has put in the object store.

---
leaks: [{kind: object-store, holders: [batches], marker: keeps}]
ray: true
"""

import ray

from benchmarks.corpus.harness import KIB, Run, filled
from benchmarks.corpus.on_ray import cluster, rounds


@ray.remote
def total(batch: object) -> int:
    return len(batch)


def main(run: Run) -> None:
    batches = []
    with cluster(run):
        for _ in rounds(run, 55):
            batches.append(ray.put(filled(int(run.rng.integers(150, 250)) * KIB)))  # <- keeps
            ray.get(total.remote(batches[-1]))
