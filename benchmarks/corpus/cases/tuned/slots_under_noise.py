"""A slotted recorder keeps 300 KiB an iteration, under batches that vary by tens of MiB.

---
leaks: [{kind: python-object, holders: [agent.recorder.advantages], marker: leak}]
"""

from dataclasses import dataclass, field

import numpy as np

from benchmarks.corpus.harness import KIB, MIB, Run, filled


@dataclass(slots=True)
class Recorder:
    advantages: list[np.ndarray] = field(default_factory=list)


@dataclass(slots=True)
class Agent:
    recorder: Recorder = field(default_factory=Recorder)
    batch: np.ndarray | None = None


def main(run: Run) -> None:
    agent = Agent()
    for _ in run.loop(400, pause=0.01):
        agent.batch = filled(run.rng.integers(1 * MIB, 24 * MIB))
        agent.recorder.advantages.append(run.rng.random(300 * KIB // 8))  # <- leak
