"""Live torch tensors, in a process that has imported torch."""

import gc
import sys
import time
from collections import Counter
from itertools import chain, compress, starmap
from typing import Any

from leakguard.probes.classes import family


def loaded_torch() -> Any:
    """torch, or None if this process has not finished importing it."""
    torch = sys.modules.get("torch")
    if torch is None or getattr(torch.__spec__, "_initializing", False):
        return None
    return torch


def instances(classes: list[type]) -> list[Any]:
    """Each instance refers to its class, so the collector finds them without a Python loop."""
    # A tuple of classes that another thread is still building refers to them too, and that thread
    # gets a SystemError if it runs while we hold it. With only C iterators here, no thread runs.
    referrers: list[Any] = []
    is_wanted = set(map(id, classes)).__contains__
    fetch = map(referrers.extend, starmap(gc.get_referrers, [classes]))
    wanted = compress(referrers, map(is_wanted, map(id, map(type, referrers))))
    return list(chain(fetch, wanted, iter(referrers.clear, None)))[1:]


class TensorCounter:
    """Counts in microseconds, by the references that instances hold to their classes.

    Code holds references to those classes too. They are counted once, by a search of the heap,
    and again after imports, which add more.
    """

    def __init__(self) -> None:
        self._other_references: dict[int, int] = {}
        self._modules = 0
        self._next_calibration = 0.0

    def count(self) -> int | None:
        if (torch := loaded_torch()) is None:
            return None
        references = _references(torch.Tensor)
        started = time.monotonic()
        if references.keys() - self._other_references.keys() or (
            len(sys.modules) != self._modules and started >= self._next_calibration
        ):
            live = Counter(id(type(tensor)) for tensor in instances(family(torch.Tensor)))
            references = _references(torch.Tensor)
            self._other_references = {cls: n - live[cls] for cls, n in references.items()}
            # The first iteration imports the most, so the calibration after it is never put off.
            wait = 500 * (time.monotonic() - started) if self._modules else 0
            self._modules, self._next_calibration = len(sys.modules), started + wait
        return max(0, sum(n - self._other_references.get(cls, n) for cls, n in references.items()))


def _references(root: type) -> dict[int, int]:
    return {id(cls): sys.getrefcount(cls) for cls in family(root)}
