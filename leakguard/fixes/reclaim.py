"""Ways to give back memory that the program has already let go of."""

import ctypes
import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass

from leakguard.probes.malloc import malloc_bytes
from leakguard.probes.process import read_memory
from leakguard.records.finding import Kind

_BYTES_PER_BLOCK = 64


@dataclass(frozen=True)
class Remedy:
    name: str
    action: str
    level: Callable[[], int]
    """The bytes that it should keep from growing."""
    means: tuple[Callable[[], object], ...]
    """The cheapest first."""


def _private_bytes() -> int:
    return read_memory().private_bytes or 0


def _live_bytes() -> int:
    """Private bytes would not fall with a collection, since the allocator keeps much."""
    in_use = malloc_bytes()
    if in_use is None:
        return _private_bytes()
    return in_use + _BYTES_PER_BLOCK * sys.getallocatedblocks()


def _trim() -> None:
    ctypes.CDLL("libc.so.6").malloc_trim(ctypes.c_size_t(0))


REMEDIES: dict[Kind, Remedy] = {
    "garbage": Remedy(
        "collect",
        "runs the garbage collector as cycles pile up",
        _live_bytes,
        (lambda: gc.collect(1), gc.collect),
    ),
    "allocator": Remedy("trim", "returns freed memory to the system", _private_bytes, (_trim,)),
}
