"""Healthy PPO on the old stack.

---
leaks: []
ray: true
"""

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import finish, small_ppo


def main(run: Run) -> None:
    finish(run, small_ppo(old_stack=True), 100)
