"""The share of a leaking run's time that the guard takes, looks included, with RLlib loaded.

    python -m benchmarks.look_share [--minutes 10]

The loop keeps 1 MiB in each iteration of half a second, and otherwise waits.
"""

import argparse
import time

import ray.rllib.algorithms.ppo  # noqa: F401  For the size of its heap.

from leakguard import Guard

LOOK = 0.1
"""A step that takes longer than this many seconds was part of a look."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    seconds = 60 * parser.parse_args().minutes
    kept, pauses, started = [], [], time.monotonic()
    with Guard() as guard:
        while (before := time.monotonic()) - started < seconds:
            guard.step()
            pauses.append(time.monotonic() - before)
            kept.append(b"x" * (1 << 20))
            time.sleep(0.5)
    looks = [pause for pause in pauses if pause > LOOK]
    print(f"{len(pauses)} iterations; the guard took {sum(pauses) / seconds:.2%} of the time")
    print(f"{len(looks)} pauses of {sum(looks):.1f} s in all, the longest {max(pauses):.2f} s")


if __name__ == "__main__":
    main()
