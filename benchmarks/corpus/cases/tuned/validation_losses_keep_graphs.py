"""A training loop lists its validation losses as tensors, each with a graph of 512 KiB.

---
leaks: [{kind: autograd-graph, holders: [history, history.validation], marker: leak}]
"""

import torch

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    torch.manual_seed(run.seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 120), torch.nn.ReLU(), torch.nn.Linear(120, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    history: dict[str, list] = {"training": [], "validation": []}
    for _ in run.loop(150):
        loss = model(torch.rand(64, 8)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history["training"].append(loss.item())
        history["validation"].append(model(torch.rand(1024, 8)).square().mean())  # <- leak
