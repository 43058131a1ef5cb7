"""`mkstemp` opens a descriptor for each episode's log, and nothing closes it.

---
leaks: [{kind: descriptor}]
"""

import os
import tempfile

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    for _ in run.loop(150):
        for _ in range(3):
            descriptor, path = tempfile.mkstemp(".log", dir=run.folder)
            os.write(descriptor, run.rng.bytes(64))
            os.unlink(path)
