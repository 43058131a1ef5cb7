"""The memory limits that can end a run, and the growth that uses them up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limit:
    """One ceiling on memory, as the one who enforces it counts."""

    name: str
    """Fit for a sentence: "<name> is reached in about 2 h"."""
    size_bytes: int
    used_bytes: int
    scope: str
    """The same in all processes of a node whose memory counts against this limit."""

    @property
    def free_bytes(self) -> int:
        return max(self.size_bytes - self.used_bytes, 0)


@dataclass(frozen=True)
class Demand:
    """One cause of growth in one process."""

    bytes_per_second: float
    bytes_per_second_range: tuple[float, float]
    scopes: tuple[str, ...]
    """Of all the limits that the process is under."""
    bytes_to_go: int | None = None
    """Until the growth meets its own ceiling; None for a leak."""
