"""Episode arrays are shrunk in place to a summary, leaving holes too small for the next ones.

Under 1% of the growth is in use. The rest is free, and glibc keeps it.

---
leaks: [{kind: allocator}]
"""

import numpy as np

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    summaries = []
    for _ in run.loop(150):
        episodes = [np.ones(15_000) for _ in range(10)]
        for episode in episodes:
            episode.resize(8, refcheck=False)
        summaries += episodes
