"""A parameter server keeps the weights of every version, for stale workers.

---
leaks: [{kind: python-object, holders: [self.by_version], marker: keeps}]
ray: true
"""

import numpy as np
import ray

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_ray import cluster, rounds

SIZE = 4096


@ray.remote(num_cpus=0)
class ParameterServer:
    def __init__(self) -> None:
        self.weights = np.zeros(SIZE)
        self.by_version: dict[int, np.ndarray] = {}
        self.version = 0

    def apply(self, *gradients: np.ndarray) -> np.ndarray:
        self.weights = self.weights - 0.1 * np.mean(gradients, axis=0)
        self.version += 1
        self.by_version[self.version] = self.weights  # <- keeps
        return self.weights


@ray.remote(num_cpus=0)
class Worker:
    def gradient(self, weights: np.ndarray, seed: int) -> np.ndarray:
        return weights - np.random.default_rng(seed).random(SIZE)


def main(run: Run) -> None:
    with cluster(run):
        server, workers = ParameterServer.remote(), [Worker.remote() for _ in range(3)]
        weights = np.zeros(SIZE)
        for _ in rounds(run, 50, pause=0.04):
            seed = int(run.rng.integers(1 << 30))
            gradients = [worker.gradient.remote(weights, seed) for worker in workers]
            weights = ray.get(server.apply.remote(*gradients))
