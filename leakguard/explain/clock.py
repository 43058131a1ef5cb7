"""The clock of a look's time box."""

import time

_WALL = 0.36


def now() -> float:
    """It runs slower while this thread waits for a core, as the run itself does.

    By the wall alone, looks on a busy node would end before they reach the holder.
    """
    return _WALL * time.monotonic() + (1 - _WALL) * time.thread_time()
