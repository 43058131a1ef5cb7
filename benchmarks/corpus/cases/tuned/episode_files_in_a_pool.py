"""Each running episode has an open log, which is closed when it ends.

---
leaks: []
"""

import os
import tempfile

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    logs: list[int] = []
    for _ in run.loop(250):
        for _ in range(3):
            descriptor, path = tempfile.mkstemp(".log", dir=run.folder)
            os.unlink(path)
            logs.append(descriptor)
        for descriptor in [log for log in logs if run.rng.random() < 0.15]:
            logs.remove(descriptor)
            os.close(descriptor)
