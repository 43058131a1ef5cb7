"""A forward hook is registered each iteration and never removed, with the mask it closes over.

---
leaks: [{kind: python-object, holders: ["model*_forward_hooks"], marker: leak}]
"""

import torch

from benchmarks.corpus.harness import Run


def add_probe(layer: torch.nn.Module) -> None:
    mask = torch.rand(512, 256)  # <- leak
    layer.register_forward_hook(lambda _, inputs, output: output * mask[0, 0])  # <- leak


def main(run: Run) -> None:
    torch.manual_seed(run.seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    for _ in run.loop(150):
        add_probe(model[0])
        with torch.no_grad():
            model(torch.rand(4, 8))
