"""The costly look inside a process that grows: who holds the memory, and which line adds to it."""

from leakguard.explain.cause import Cause, Explanation
from leakguard.explain.gpu import unheld
from leakguard.explain.inquiry import Inquiry

__all__ = ["Cause", "Explanation", "Inquiry", "unheld"]
