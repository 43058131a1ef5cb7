"""A module's list gains one float a step, in a loop of tens of thousands of steps a second.

---
leaks: [{kind: python-object, holders: [REWARDS], marker: leak}]
"""

import random
import time

from benchmarks.corpus.harness import Run

REWARDS: list[float] = []


def main(run: Run) -> None:
    for step in run.loop(1_000_000, pause=0):
        REWARDS.append(random.random())  # <- leak
        if step % 1000 == 0:
            time.sleep(0.005)
