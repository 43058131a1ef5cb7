"""The locals of running frames and generators."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from leakguard.explain import origin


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
    # It is emptied unless the user holds it too, or a trace function is about to write it back.
    control: dict[str, object] = {}
    if (
        type(view) is dict
        and sys.getrefcount(view) == sys.getrefcount(control) + 1
        and not _may_be_traced(frame)
    ):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return variables


def _may_be_traced(frame: FrameType) -> bool:
    hooks = (frame.f_trace, threading.gettrace(), threading.getprofile())
    return any(hook is not None for hook in hooks)
