"""Workers read ever more of a fixed dataset in the store, so only their RSS rises.

---
ray: true
"""

import ray

from benchmarks.corpus.harness import MIB, Run, filled
from benchmarks.corpus.on_ray import cluster, rounds


@ray.remote
class Reader:
    def read(self, dataset: object, start: int) -> int:
        return int(dataset[start : start + MIB // 4].sum())


def main(run: Run) -> None:
    with cluster(run):
        dataset, readers = ray.put(filled(300 * MIB)), [Reader.remote() for _ in range(2)]
        for number, _ in enumerate(rounds(run, 50)):
            ray.get([reader.read.remote(dataset, number * MIB // 4) for reader in readers])
