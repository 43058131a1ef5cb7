"""Healthy IMPALA, whose runner samples while the learner's thread trains.

---
leaks: []
ray: true
"""

from ray.rllib.algorithms.impala import IMPALAConfig

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import STEPS, finish, small


def main(run: Run) -> None:
    config = small(IMPALAConfig()).env_runners(num_env_runners=1, rollout_fragment_length=STEPS)
    # With no timeout, the algorithm spins while it waits for samples.
    finish(run, config.training(timeout_s_sampler_manager=1.0), 70)
