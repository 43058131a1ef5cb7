"""Assets are loaded as they are first needed, so growth is fast at first and then dies away.

---
leaks: []
"""

from benchmarks.corpus.harness import KIB, Run, filled


def main(run: Run) -> None:
    assets = {}
    for _ in run.loop(250):
        for name in run.rng.integers(200, size=24).tolist():
            if name not in assets:
                assets[name] = filled(256 * KIB)
