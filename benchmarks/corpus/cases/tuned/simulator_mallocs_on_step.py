"""A simulator loses a small C block of contacts on each step: 100 KiB an iteration.

---
leaks: [{kind: native}]
deadline: 300
"""

from benchmarks.corpus import libc
from benchmarks.corpus.harness import Run


class Simulator:
    def step(self, contacts: int) -> None:
        libc.allocate(64 * contacts)


def main(run: Run) -> None:
    env = Simulator()
    for _ in run.loop(360):
        for contacts in run.rng.integers(4, 13, size=200).tolist():
            env.step(contacts)
