"""Every tenth iteration records a video of varying length, and the last three are kept.

---
leaks: []
"""

import numpy as np

from benchmarks.corpus.harness import MIB, Run, filled


def main(run: Run) -> None:
    videos: list[np.ndarray] = []
    for iteration in run.loop(300):
        if iteration % 10 == 0:
            videos = [*videos[-2:], filled(run.rng.integers(4 * MIB, 8 * MIB))]
