"""Batches vary by tens of MiB, in slow swells, and nothing is kept.

---
leaks: []
"""

from benchmarks.corpus.harness import MIB, Run, filled


def main(run: Run) -> None:
    latest = {}
    swell = 0.0
    for _ in run.loop(400, pause=0.01):
        swell = 0.8 * swell + run.rng.normal(0, 3)
        latest["batch"] = filled(int(max(12 + swell, 1) * MIB))
