"""A connector sums an encoder's output with gradients on; the graph gains 1 MiB an iteration.

---
leaks: [{kind: autograd-graph, holders: [total_novelty], marker: leak}]
deadline: 30
ray: true
"""

from typing import Any

import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import finish, small_ppo


class Novelty(ConnectorV2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.encoder = torch.nn.Sequential(torch.nn.Linear(4, 4096), torch.nn.Tanh())
        self.total_novelty = torch.zeros(())

    def __call__(self, *, batch: dict, episodes: list, **kwargs: Any) -> dict:
        for episode in episodes:
            code = self.encoder(torch.as_tensor(episode.get_observations(-1)))
            self.total_novelty = self.total_novelty + code.mean()  # <- leak
        return batch


def main(run: Run) -> None:
    config = small_ppo().env_runners(env_to_module_connector=lambda *args, **kwargs: Novelty())
    finish(run, config, 60)
