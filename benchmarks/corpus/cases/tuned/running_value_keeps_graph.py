"""A running mean is a tensor with a graph, and the graph gains 1 MiB an iteration.

---
leaks: [{kind: autograd-graph, holders: [stats.mean_value], marker: leak}]
deadline: 30
"""

import torch

from benchmarks.corpus.harness import Run


class Stats:
    def __init__(self) -> None:
        self.mean_value = torch.zeros(())

    def update(self, values: torch.Tensor) -> None:
        self.mean_value = 0.99 * self.mean_value + 0.01 * values.mean()  # <- leak


def main(run: Run) -> None:
    torch.manual_seed(run.seed)
    critic = torch.nn.Sequential(torch.nn.Linear(8, 248), torch.nn.Tanh(), torch.nn.Linear(248, 1))
    stats = Stats()
    for _ in run.loop(100):
        stats.update(critic(torch.rand(1024, 8)))
