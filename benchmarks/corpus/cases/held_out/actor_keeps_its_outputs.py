"""An actor that returns torch tensors keeps each one, about 400 KiB a second.

---
leaks: [{kind: python-object, holders: [self.served], marker: keeps}]
ray: true
"""

import ray

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_ray import cluster, rounds


@ray.remote
class Encoder:
    def __init__(self) -> None:
        import torch

        self.layer = torch.nn.Linear(16, 160).requires_grad_(False)
        self.served: list = []

    def encode(self, size: int) -> object:
        features = self.layer(self.layer.weight.new_ones(size, 16))
        self.served.append(features)  # <- keeps
        return features


def main(run: Run) -> None:
    with cluster(run):
        encoder = Encoder.remote()
        for _ in rounds(run, 60):
            ray.get(encoder.encode.remote(int(run.rng.integers(24, 48))))
