"""A forward hook that holds a mask is registered for one pass and removed.

---
leaks: []
"""

import torch

from benchmarks.corpus.harness import Run


def probe(model: torch.nn.Module) -> None:
    mask = torch.rand(512, 256)
    with model.register_forward_hook(lambda _, inputs, output: output * mask[0, 0]):
        model(torch.rand(4, 8)).sum().backward()


def main(run: Run) -> None:
    torch.manual_seed(run.seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    for _ in run.loop(200):
        probe(model)
