"""The locals of running frames and generators."""

import ctypes
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat
from types import FrameType

from leakguard.explain import origin

_READS_LOCALS = frozenset(("locals", "vars", "exec", "eval", "f_locals"))


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first, without leakguard's own."""
    while frame is not None:
        if origin.of_file(frame.f_code.co_filename) != origin.OURS:
            yield frame
        frame = frame.f_back


def running() -> list[tuple[FrameType, dict[str, object]]]:
    """The frames of all threads with their variables, each thread's outermost first.

    This thread comes first, and then the main one.
    """
    tops = sys._current_frames()
    own = list(stack(tops.pop(threading.get_ident())))
    found = [(frame, local_variables(frame)) for frame in reversed(own)]
    main = threading.main_thread().ident
    for thread in sorted(tops, key=lambda thread: thread != main):
        for frame in reversed(list(stack(tops[thread]))):
            found.append((frame, local_variables(frame, of_other_thread=True)))
    return found


def local_variables(frame: FrameType, of_other_thread: bool = False) -> dict[str, object]:
    """A function's variables; none for the frame of a module or class body."""
    code = frame.f_code
    if not code.co_flags & 1:  # CO_OPTIMIZED
        return {}
    # On 3.10, a thread that is inside a trace function would lose the variables that we empty.
    if of_other_thread and sys.version_info < (3, 11):
        return {}
    view = frame.f_locals
    variables = dict(view)
    # Before Python 3.13, reading f_locals leaves a copy in the frame that keeps every value alive.
    # It is emptied unless the program uses it too, or a trace function is about to write it back.
    if type(view) is not dict or _may_be_traced(frame):
        return variables
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    # With the copy empty this writes nothing. It tells Python not to refill it for a tracer.
    settle = map(ctypes.pythonapi.PyFrame_LocalsToFast, [ctypes.py_object(frame)], [0])
    empty = chain(map(view.pop, names, repeat(None)), settle)
    probe: dict[str, object] = {}
    ours_alone = sys.getrefcount(probe) + 3  # The frame, `view.pop` and the list below.
    is_unused: Iterable[bool] = map(ours_alone.__eq__, map(sys.getrefcount, [view]))
    if not of_other_thread and _READS_LOCALS.isdisjoint(code.co_names):
        is_unused = [True]
    # These are all C iterators, so no thread runs from the test to the end. One that refilled the
    # copy in between would have its variables set back to those values.
    list(chain.from_iterable(compress([empty], is_unused)))
    return variables


def _may_be_traced(frame: FrameType) -> bool:
    hooks = (frame.f_trace, threading.gettrace(), threading.getprofile())
    return any(hook is not None for hook in hooks)
