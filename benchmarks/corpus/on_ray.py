"""Runs a case's plain Ray program under `ClusterGuard`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from benchmarks.corpus.harness import Run
from leakguard.bridge.embedded import embedded_ray


@contextmanager
def cluster(run: Run) -> Iterator[None]:
    from leakguard.cluster import ClusterGuard

    with embedded_ray(num_cpus=2), ClusterGuard(**run.settings()) if run.guarded else nullcontext():
        yield


def rounds(run: Run, seconds: float, pause: float = 0.05) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        run.tick()
        time.sleep(pause)
