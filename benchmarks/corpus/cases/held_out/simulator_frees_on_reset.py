"""A simulator frees its C blocks on each reset, and then allocates a world of another size.

---
leaks: []
"""

from benchmarks.corpus import libc
from benchmarks.corpus.harness import KIB, Run


def main(run: Run) -> None:
    world: list[int] = []
    for _ in run.loop(250):
        while world:
            libc.free(world.pop())
        bodies = run.rng.integers(KIB, 64 * KIB, size=run.rng.integers(50, 150))
        world += map(libc.allocate, bodies.tolist())
