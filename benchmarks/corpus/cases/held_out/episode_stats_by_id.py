"""A dict gains a key each episode: 100 KiB an iteration, in plain floats.

---
leaks: [{kind: python-object, holders: [tracker.rewards], marker: leak}]
deadline: 300
"""

import numpy as np

from benchmarks.corpus.harness import Run


class Tracker:
    def __init__(self) -> None:
        self.rewards: dict[str, list[float]] = {}

    def on_episode_end(self, episode_id: str, rng: np.random.Generator) -> None:
        self.rewards[episode_id] = rng.random(640).tolist()  # <- leak


def main(run: Run) -> None:
    tracker = Tracker()
    for _ in run.loop(360):
        for _ in range(4):
            tracker.on_episode_end(run.rng.bytes(8).hex(), run.rng)
