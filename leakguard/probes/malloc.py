"""glibc's own count of the bytes in use."""

import ctypes
from collections.abc import Callable
from functools import cache


class _Mallinfo2(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@cache
def _mallinfo2() -> Callable[[], _Mallinfo2] | None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        return None
    # Under a preloaded jemalloc or tcmalloc, glibc's figure would stay flat through any leak.
    glibc_malloc = ctypes.CDLL("libc.so.6").malloc
    if _address(libc.malloc) != _address(glibc_malloc):
        return None
    libc.mallinfo2.restype = _Mallinfo2
    function: Callable[[], _Mallinfo2] = libc.mallinfo2
    return function


def _address(function: "ctypes._NamedFuncPointer") -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def malloc_bytes() -> int | None:
    """Bytes handed out and not yet freed, or None where malloc is not glibc 2.33 or later."""
    mallinfo2 = _mallinfo2()
    if mallinfo2 is None:
        return None
    info = mallinfo2()
    return int(info.uordblks + info.hblkhd)


def malloc_free_bytes() -> int | None:
    """Bytes that were freed and that glibc still keeps."""
    mallinfo2 = _mallinfo2()
    return None if mallinfo2 is None else int(mallinfo2().fordblks)
