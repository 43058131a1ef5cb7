"""A figure is made every other iteration and closed, which leaves cycles for the collector.

---
leaks: []
"""

import matplotlib.pyplot as plt

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    for iteration in run.loop(240):
        if iteration % 2 == 0:
            figure, axes = plt.subplots()
            axes.plot(run.rng.random(100))
            plt.close(figure)
