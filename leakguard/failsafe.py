"""Keeps the guard's own failures away from the run."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

logger = logging.getLogger("leakguard")

P = ParamSpec("P")
T = TypeVar("T")


class Fuse:
    """Runs one part of the guard until its first failure, which is logged once."""

    def __init__(self, part: str) -> None:
        self._part = part
        self.blown = False

    def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        if self.blown:
            return None
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.blown = True
            # As text: a log record that held the exception would keep the user's frames alive.
            logger.warning(
                "leakguard: %s is now off, and the run goes on without it. Cause: %s",
                self._part,
                f"{type(error).__name__}: {error}",
            )
            logger.debug("leakguard: traceback of that failure", exc_info=True)
            return None
