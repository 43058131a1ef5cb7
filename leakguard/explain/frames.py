"""The locals of running frames and generators."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from leakguard.explain import origin

_READS_LOCALS = frozenset(("locals", "vars", "exec", "eval", "f_locals"))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first, without leakguard's own."""
    while frame is not None:
        if origin.of_file(frame.f_code.co_filename) != origin.OURS:
            yield frame
        frame = frame.f_back


def running() -> list[FrameType]:
    """The frames of all threads, this thread first and each outermost first."""
    tops = sys._current_frames()
    ordered = [tops.pop(threading.get_ident()), *tops.values()]
    found = [frame for top in ordered for frame in reversed(list(stack(top)))]
    ordered.clear()  # It holds this frame: a cycle that would keep the callers' locals alive.
    return found


def local_variables(frame: FrameType) -> dict[str, object]:
    """A function's variables; none for the frame of a module or class body."""
    code = frame.f_code
    if not code.co_flags & 1:  # CO_OPTIMIZED
        return {}
    view = frame.f_locals
    variables = dict(view)
    # Before Python 3.13, reading f_locals leaves a copy in the frame that keeps every value alive.
    # It is emptied unless the function uses it too, or a trace function is about to write it back.
    probe: dict[str, object] = {}
    is_ours_alone = sys.getrefcount(view) == sys.getrefcount(probe) + 1
    is_unused = is_ours_alone or _READS_LOCALS.isdisjoint(code.co_names)
    if type(view) is dict and is_unused and not _may_be_traced(frame):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
        # With the copy empty this writes nothing. It tells Python not to refill it for a tracer.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    return variables


def _may_be_traced(frame: FrameType) -> bool:
    hooks = (frame.f_trace, threading.gettrace(), threading.getprofile())
    return any(hook is not None for hook in hooks)
