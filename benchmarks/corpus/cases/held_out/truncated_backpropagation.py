"""A loss and its graph grow for 16 iterations, until each backward pass.

---
leaks: []
"""

import torch

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    torch.manual_seed(run.seed)
    cell = torch.nn.GRUCell(16, 64)
    hidden, loss = torch.zeros(128, 64), torch.zeros(())
    for iteration in run.loop(200):
        for _ in range(3):
            hidden = cell(torch.rand(128, 16), hidden)
            loss = loss + hidden.square().mean()
        if iteration % 16 == 0:
            loss.backward()
            hidden, loss = hidden.detach(), torch.zeros(())
