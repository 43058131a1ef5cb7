"""On the old stack, DQN's buffer fills for 50 iterations and is then full.

---
leaks: []
bounded: true
ray: true
"""

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import STEPS, finish, small_dqn


def main(run: Run) -> None:
    finish(run, small_dqn(capacity=50 * STEPS, old_stack=True), 80)
