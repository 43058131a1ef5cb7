"""A loop whose memory is garbage, or freed and kept by malloc: reclaimable.py KIND MODE."""

import gc
import json
import sys
import time
from dataclasses import asdict

import leakguard

MIB = 1 << 20


class Node:
    def __init__(self):
        self.value, self.itself = b"x" * MIB, self


headers = []


def garbage():
    Node()


def allocator():
    """The few bytes that stay of each packet keep the heap from shrinking.

    One or two of them find a hole, by the heap's layout. The rest still make an urgent leak.
    """
    packets = [bytearray(b"x") * (120 << 10) for _ in range(10)]
    for packet in packets:
        del packet[32:]
    headers.extend(packets)


kind, mode = sys.argv[1:]
gc.disable()
levels = []
with leakguard.Guard(mode=mode) as guard:
    for _ in range(240):
        globals()[kind]()
        time.sleep(0.01)
        levels.append(guard.step()["private_bytes"])
found = [asdict(finding) for finding in guard.findings]
print(json.dumps({"levels": levels, "findings": found}))
