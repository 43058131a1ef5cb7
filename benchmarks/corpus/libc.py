"""C's allocator, standing in for a simulator's native code."""

import ctypes

_LIBC = ctypes.CDLL(None)
_LIBC.malloc.argtypes = [ctypes.c_size_t]
_LIBC.malloc.restype = ctypes.c_void_p
_LIBC.free.argtypes = [ctypes.c_void_p]
_LIBC.free.restype = None


def allocate(size: int) -> int:
    """The address of a new block, with its pages touched."""
    address = _LIBC.malloc(size)
    if address is None:
        raise MemoryError
    ctypes.memset(address, 1, size)
    return address


def free(address: int) -> None:
    _LIBC.free(address)
