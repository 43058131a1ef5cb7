"""RSS rises by 1 MiB an iteration as a fixed data set in the object store is read through.

---
leaks: []
ray: true
"""

import ray

from benchmarks.corpus.harness import MIB, Run, filled
from leakguard.bridge.embedded import embedded_ray


def main(run: Run) -> None:
    with embedded_ray(num_cpus=1):
        shards = ray.get(load_shards.remote(120))
        for iteration in run.loop(len(shards)):
            ray.get(shards[iteration - 1]).sum()


@ray.remote
def load_shards(count: int) -> list[ray.ObjectRef]:
    return [ray.put(filled(MIB)) for _ in range(count)]
