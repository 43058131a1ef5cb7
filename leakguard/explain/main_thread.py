"""Runs a function on the main thread, since only a thread itself can set its trace function."""

import ctypes
from collections import deque
from collections.abc import Callable

from leakguard.failsafe import Fuse

_MAX_WAITING = 64


class _Errands:
    """Python runs a pending C function on the main thread, between two instructions.

    Ours is `PyObject_IsTrue` of this object, for which False stands for success. Unlike a ctypes
    callback, this lets a KeyboardInterrupt through.
    """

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
_ERRANDS = _Errands()  # It is never freed, since a pending call does not keep its argument alive.
ENTRY = _Errands.__bool__.__code__


def call_soon(function: Callable[[], object]) -> None:
    """Returns at once. A main thread that is in native code makes the call on its return."""
    _ERRANDS.waiting.append(function)
    if not _ERRANDS.is_pending:
        _ERRANDS.is_pending = True
        if _add_pending_call(_IS_TRUE, _ERRANDS) != 0:
            _ERRANDS.is_pending = False
