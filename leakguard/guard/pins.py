"""The finding on a process that pins ever more of the object store.

Only the node's watcher can see the bytes, and only the process can see what holds them.
"""

import time
from dataclasses import replace

from leakguard.detect import Growth
from leakguard.explain.look import Roots
from leakguard.explain.pins import ADVICE, Pinner, count_pins, find_pinner
from leakguard.explain.table import Table
from leakguard.records.finding import Finding

SIGNAL = "store_bytes"

_FIRST_WAIT = 3.0
_TRIES = 3


def pinning(process: str, growth: Growth) -> Finding:
    return Finding(
        process,
        "leak",
        "object-store",
        ADVICE,
        signal=SIGNAL,
        bytes_per_second=growth.per_second,
        bytes_per_second_range=growth.per_second_range,
        description="objects that it pins in the object store, or has made it spill to disk",
    )


class PinCase:
    def __init__(self, roots: Roots) -> None:
        self._roots = roots
        self._begin()

    def _begin(self) -> None:
        self._growth: Growth | None = None
        self._before: Table | None = None
        self._pinner: Pinner | None = None
        self._looked_at = self._bytes_a_pin = 0.0
        self._tries = 0

    def step(self, growth: Growth | None) -> None:
        if growth is None:
            self._begin()
            return
        self._growth = growth
        if self._pinner or self._tries >= _TRIES:
            return
        if self._before is None:
            self._looked_at, self._before = time.monotonic(), count_pins(self._roots)
        elif (waited := time.monotonic() - self._looked_at) >= _FIRST_WAIT * 3**self._tries:
            self._tries += 1
            if pinner := find_pinner(self._roots, self._before):
                self._pinner, self._bytes_a_pin = pinner, growth.per_second * waited / pinner.gained
            if pinner or self._tries >= _TRIES:
                self._before = None

    def finding(self, process: str) -> Finding | None:
        """None until the look has answered: what it finds may have a ceiling."""
        growth, pinner = self._growth, self._pinner
        if growth is None or pinner is None:
            return pinning(process, growth) if growth and self._tries >= _TRIES else None
        cause = pinner.cause
        if cause.owner == "ray":
            return None  # A replay buffer or a pipeline, which Ray itself bounds.
        finding = replace(
            pinning(process, growth),
            holder=cause.holder,
            description=cause.description,
            source=cause.source,
            source_text=cause.source_text,
            owner=cause.owner,
        )
        if pinner.when_full is None:
            return finding
        full = round(pinner.when_full * self._bytes_a_pin)
        advice = "nothing, if the object store has room for it"
        return replace(finding, verdict="bounded", bytes_when_full=full, advice=advice)
