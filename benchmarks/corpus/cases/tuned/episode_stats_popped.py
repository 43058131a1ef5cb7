"""A dict gains a key for each episode, and loses it when that episode ends.

---
leaks: []
"""

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    rewards: dict[str, list[float]] = {}
    for _ in run.loop(360):
        for _ in range(4):
            rewards[run.rng.bytes(8).hex()] = []
        for episode_id in list(rewards):
            rewards[episode_id] += run.rng.random(100).tolist()
            if run.rng.random() < 0.15:
                del rewards[episode_id]
