"""A simulator allocates its world in C on each reset, and frees nothing: 1 MiB an iteration.

---
leaks: [{kind: native}]
deadline: 30
"""

from benchmarks.corpus import libc
from benchmarks.corpus.harness import KIB, Run


class Simulator:
    def reset(self) -> None:
        self.world = libc.allocate(256 * KIB)


def main(run: Run) -> None:
    env = Simulator()
    for _ in run.loop(100):
        for _ in range(4):
            env.reset()
