"""A training loop keeps a running mean as a detached tensor.

---
leaks: []
"""

import torch

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    torch.manual_seed(run.seed)
    critic = torch.nn.Sequential(torch.nn.Linear(8, 248), torch.nn.Tanh(), torch.nn.Linear(248, 1))
    optimizer = torch.optim.Adam(critic.parameters())
    mean_value = torch.zeros(())
    for _ in run.loop(200):
        values = critic(torch.rand(1024, 8))
        optimizer.zero_grad()
        values.square().mean().backward()
        optimizer.step()
        mean_value = 0.99 * mean_value + 0.01 * values.detach().mean()
