"""DQN's buffer fills by 1 MiB an iteration, for the whole run.

---
leaks: []
bounded: true
mib_when_full: 210
ray: true
"""

from benchmarks.corpus.harness import Run
from benchmarks.corpus.on_rllib import STEPS, finish, small_dqn


def main(run: Run) -> None:
    finish(run, small_dqn(capacity=200 * STEPS), 70)
