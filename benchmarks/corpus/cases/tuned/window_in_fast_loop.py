"""A loop of tens of thousands of steps a second keeps its last thousand rewards.

---
leaks: []
"""

import random
import time
from collections import deque

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    rewards: deque[float] = deque(maxlen=1000)
    for step in run.loop(1_000_000, pause=0):
        rewards.append(random.random())
        if step % 1000 == 0:
            time.sleep(0.005)
