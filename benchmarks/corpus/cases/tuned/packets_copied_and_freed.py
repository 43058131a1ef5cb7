"""Headers are copied out of receive buffers of many sizes, so glibc can use the space again.

---
leaks: []
"""

from collections import deque

from benchmarks.corpus.harness import KIB, Run


def main(run: Run) -> None:
    headers: deque[bytes] = deque(maxlen=200)
    for _ in run.loop(250):
        sizes = run.rng.integers(8 * KIB, 120 * KIB, size=30).tolist()
        packets = [bytearray(b"\x01") * size for size in sizes]
        headers.extend(bytes(packet[:600]) for packet in packets)
