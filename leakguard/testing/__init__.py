"""Checks for leaks before the long run. The pytest fixture `leak_guard` is in `plugin`."""

from leakguard.testing.check import check_leaks
from leakguard.testing.loop import LoopCheck
from leakguard.testing.outcome import Evidence, LeakCheckError, LeakFound, TooShortToTell

__all__ = ["Evidence", "LeakCheckError", "LeakFound", "LoopCheck", "TooShortToTell", "check_leaks"]
