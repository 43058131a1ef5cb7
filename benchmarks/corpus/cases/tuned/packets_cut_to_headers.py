"""Receive buffers are cut to their headers, which pin the freed rest in glibc's heap.

Under 1% of the growth is in use.

---
leaks: [{kind: allocator}]
"""

from benchmarks.corpus.harness import KIB, Run


def main(run: Run) -> None:
    headers = []
    for _ in run.loop(200):
        packets = [bytearray(b"\x01") * (96 * KIB) for _ in range(8)]
        for packet in packets:
            del packet[32:]
        headers += packets
