"""Each iteration leaves a block of 256 KiB in /dev/shm, while private memory stays flat.

---
leaks: [{kind: descriptor}]
"""

import os
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

from benchmarks.corpus.harness import KIB, Run


def main(run: Run) -> None:
    prefix = f"corpus-{os.getpid()}-"
    try:
        for iteration in run.loop(120):
            block = SharedMemory(f"{prefix}{iteration}", create=True, size=256 * KIB)
            block.buf[:] = run.rng.bytes(block.size)
            block.close()
    finally:
        for path in Path("/dev/shm").glob(f"{prefix}*"):
            SharedMemory(path.name).unlink()
