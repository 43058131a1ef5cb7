"""Memory rises once, when evaluation builds its envs.

---
leaks: []
"""

from benchmarks.corpus.harness import MIB, Run, filled


def main(run: Run) -> None:
    first = run.rng.integers(40, 90)
    evaluation_envs = []
    for iteration in run.loop(250):
        if iteration == first:
            evaluation_envs += [filled(15 * MIB) for _ in range(8)]
