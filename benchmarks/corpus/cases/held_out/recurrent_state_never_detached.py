"""An acting policy carries its hidden state on with gradients, across all episodes.

---
leaks: [{kind: autograd-graph, holders: [actor.hidden], marker: leak}]
"""

import torch

from benchmarks.corpus.harness import Run


class Actor:
    def __init__(self) -> None:
        self.cell = torch.nn.GRUCell(16, 64)
        self.hidden = torch.zeros(32, 64)

    def act(self, observations: torch.Tensor) -> list[int]:
        self.hidden = self.cell(observations, self.hidden)  # <- leak
        return self.hidden.argmax(dim=1).tolist()


def main(run: Run) -> None:
    torch.manual_seed(run.seed)
    actor = Actor()
    for _ in run.loop(120):
        for _ in range(10):
            actor.act(torch.rand(32, 16))
