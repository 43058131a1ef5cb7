"""Runs a function on the main thread, since only a thread itself can set its trace function."""

import ctypes
from collections import deque
from collections.abc import Callable

from leakguard.failsafe import Fuse

_MAX_WAITING = 64


class _Errands:
    """Its truth test runs the functions that are waiting."""

    def __init__(self) -> None:
        self.waiting: deque[Callable[[], object]] = deque(maxlen=_MAX_WAITING)
        self.is_pending = False
        self._fuse = Fuse("tracing the main thread")

    def __bool__(self) -> bool:
        self.is_pending = False
        while self.waiting:
            self._fuse(self.waiting.popleft())
        return False


_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_IS_TRUE = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
_ERRANDS = _Errands()
ENTRY = _Errands.__bool__.__code__


def bool_soon(value: object) -> bool:
    """Has the main thread call `bool(value)` between two instructions. False if the queue is full.

    `__bool__` must give False, which stands for success, and `value` must never be freed: a
    pending call does not keep it alive. Unlike a ctypes callback, this lets a KeyboardInterrupt
    through.
    """
    return bool(_add_pending_call(_IS_TRUE, value) == 0)


def call_soon(function: Callable[[], object]) -> None:
    """Returns at once. A main thread that is in native code makes the call on its return."""
    _ERRANDS.waiting.append(function)
    if not _ERRANDS.is_pending:
        _ERRANDS.is_pending = True
        if not bool_soon(_ERRANDS):
            _ERRANDS.is_pending = False
