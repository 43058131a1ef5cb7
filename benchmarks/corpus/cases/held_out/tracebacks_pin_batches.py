"""A caught exception and its frame keep each other, and a batch, with the collector turned off.

---
leaks: [{kind: garbage}]
"""

import gc

import numpy as np

from benchmarks.corpus.harness import Run


def update(rng: np.random.Generator) -> bool:
    batch = rng.random((256, 256))
    failure = None
    try:
        raise FloatingPointError(f"the loss diverged on {len(batch)} rows")
    except FloatingPointError as error:
        failure = error
    return failure is None


def main(run: Run) -> None:
    gc.disable()
    for _ in run.loop(150):
        update(run.rng)
