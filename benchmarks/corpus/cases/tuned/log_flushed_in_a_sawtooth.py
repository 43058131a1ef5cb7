"""Rollouts pile up at 2 MiB an iteration, and are written out every 20 iterations.

---
leaks: []
"""

from benchmarks.corpus.harness import MIB, Run, filled


def main(run: Run) -> None:
    unwritten = []
    for _ in run.loop(260):
        unwritten.append(filled(int(run.rng.uniform(1.8, 2.2) * MIB)))
        if len(unwritten) == 20:
            unwritten.clear()
