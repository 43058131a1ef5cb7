"""Pickles that load where leakguard is not installed.

Ray pickles callbacks into checkpoints and experiment state. This module's loader is pickled by
value, so it travels inside them, and must refer to nothing else in leakguard.
"""

import pickle
import sys
from collections.abc import Callable
from typing import Any

from ray import cloudpickle


def reduce_portably(
    build: Callable[..., Any], arguments: tuple[Any, ...], fallback: Callable[[], Any]
) -> tuple[Any, ...]:
    """For `__reduce__`: loads as `build(*arguments)`, or without leakguard as `fallback()`."""
    return _load, (cloudpickle.dumps((build, arguments)), fallback)


def _load(payload, fallback):  # type: ignore[no-untyped-def]  # Annotations would be pickled too.
    try:
        __import__("leakguard.bridge")
    except ImportError:
        return fallback()
    build, arguments = pickle.loads(payload)
    return build(*arguments)


cloudpickle.register_pickle_by_value(sys.modules[__name__])
