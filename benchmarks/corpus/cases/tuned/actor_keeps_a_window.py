"""An actor keeps its latest outputs, in a deque that will hold 94 MiB.

---
bounded: true
mib_when_full: 94
ray: true
"""

from collections import deque

import ray

from benchmarks.corpus.harness import KIB, Run, filled
from benchmarks.corpus.on_ray import cluster, rounds


@ray.remote
class Encoder:
    def __init__(self) -> None:
        self.served: deque = deque(maxlen=2000)

    def encode(self) -> int:
        self.served.append(filled(48 * KIB))
        return len(self.served)


def main(run: Run) -> None:
    with cluster(run):
        encoder = Encoder.remote()
        for _ in rounds(run, 50):
            ray.get(encoder.encode.remote())
