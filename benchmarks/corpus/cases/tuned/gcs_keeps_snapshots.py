"""A program logs snapshots to Ray's key-value store, so the GCS grows while all else is flat.

---
leaks: [{kind: process}]
ray: true
"""

from ray.experimental import internal_kv

from benchmarks.corpus.harness import KIB, Run
from benchmarks.corpus.on_ray import cluster, rounds


def main(run: Run) -> None:
    with cluster(run):
        for number, _ in enumerate(rounds(run, 60)):
            internal_kv._internal_kv_put(f"snapshot-{number}", run.rng.bytes(400 * KIB))
