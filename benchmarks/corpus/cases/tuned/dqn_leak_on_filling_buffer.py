"""While DQN's buffer fills by 1 MiB an iteration, a callback keeps as much again.

---
leaks: [{kind: python-object, holders: [q_tables], marker: leak}]
deadline: 30
ray: true
"""

from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback

from benchmarks.corpus.harness import MIB, Run
from benchmarks.corpus.on_rllib import STEPS, finish, small_dqn


class QTables(RLlibCallback):
    def __init__(self) -> None:
        super().__init__()
        self.q_tables: list[np.ndarray] = []

    def on_train_result(self, **kwargs: Any) -> None:
        self.q_tables.append(np.ones(MIB // 8))  # <- leak


def main(run: Run) -> None:
    finish(run, small_dqn(capacity=200 * STEPS), 60, QTables)
