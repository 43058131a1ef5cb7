"""Healthy PPO, which first evaluates at iteration 25, and saves checkpoints.

---
leaks: []
ray: true
"""

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import small_ppo, train


def main(run: Run) -> None:
    config = small_ppo().evaluation(evaluation_interval=25, evaluation_duration=2)
    for algorithm in train(run, config, 90):
        if algorithm.iteration % 20 == 0:
            algorithm.save_to_path(run.folder / "checkpoint")
