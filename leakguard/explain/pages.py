"""Memory by the page: scratch space outside malloc, and how much of a buffer is resident."""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

CHUNK_SHIFT = 26
SLOT_SHIFT = 4  # No two objects start within the same 16 bytes.
SLOT_MASK = (1 << (CHUNK_SHIFT - SLOT_SHIFT)) - 1

Marks = defaultdict[int, mmap.mmap]


def scratch(size: int) -> mmap.mmap:
    """Zeroed memory that costs only the pages written, and goes back to the system whole."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages


def new_marks() -> Marks:
    """A set of addresses, at a sixteenth of the memory they span. A `set` of ids takes 80 MB."""
    return defaultdict(partial(scratch, SLOT_MASK + 1))


def mark(marks: Marks, address: int) -> bool:
    """Mark an address, and say whether it is new."""
    chunk, slot = marks[address >> CHUNK_SHIFT], address >> SLOT_SHIFT & SLOT_MASK
    if chunk[slot]:
        return False
    chunk[slot] = 1
    return True


def is_marked(marks: Marks, address: int) -> bool:
    return bool(marks[address >> CHUNK_SHIFT][address >> SLOT_SHIFT & SLOT_MASK])


@cache
def _mincore() -> Callable[..., int]:
    # PyDLL keeps the GIL, so no other thread can free the buffer during the call.
    function = ctypes.PyDLL(None).mincore
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
    return function


def resident_bytes(address: int, size: int) -> int:
    """How much of a buffer has been touched; all of it where the kernel will not say."""
    start = address - address % mmap.PAGESIZE
    span = address + size - start
    flags = ctypes.create_string_buffer(-(-span // mmap.PAGESIZE))
    if _mincore()(start, span, flags) != 0:
        return size
    return max(0, size - flags.raw.count(0) * mmap.PAGESIZE)
