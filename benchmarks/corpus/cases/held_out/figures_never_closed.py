"""A figure is made each iteration, and pyplot keeps it.

---
leaks: [{kind: descriptor, marker: leak}]
"""

import matplotlib.pyplot as plt

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    for _ in run.loop(100):
        _, axes = plt.subplots()  # <- leak
        axes.plot(run.rng.random(100))
