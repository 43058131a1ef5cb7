"""What a job's driver, its overseer and the guards in its processes tell each other."""

from collections.abc import Iterator

import msgspec

from leakguard.bridge.store import Store
from leakguard.detect import Growth
from leakguard.settings.record import Mode


class Host(msgspec.Struct, frozen=True):
    """The driver's guard, to which visitors report."""

    address: str
    mode: Mode
    process_memory_limit: int | None
    eager: bool
    """Actors are visited as they are made, and not only once they have lived a while."""
    beat: int = 0
    closing: bool = False


class Wanted(msgspec.Struct, frozen=True):
    """An actor with no guard inside."""

    actor: str
    pid: int
    owner: str
    """The id of the worker that made it."""


class Bulletin(msgspec.Struct, frozen=True):
    """From the overseer."""

    epoch: str
    """A new one has no cards yet."""
    pinning: dict[str, Growth] = {}
    """By `place_of` each process that pins ever more of the object store."""
    wanted: tuple[Wanted, ...] = ()


class Card(msgspec.Struct, frozen=True, tag=True):
    """From a process that has a guard inside."""

    process: str
    node: str
    pid: int
    actor: str | None
    threads: int | None
    """That torch or OpenMP may run at once."""


class TrialNews(msgspec.Struct, frozen=True, tag=True):
    trial: str
    actor: str | None
    """None once the trial has ended."""
    time: float


def place_of(node: str, pid: int) -> str:
    return f"{node}/{pid}"


class Board:
    """One job's."""

    def __init__(self) -> None:
        self._store = Store("board")

    @property
    def is_connected(self) -> bool:
        return self._store.is_connected

    def host(self) -> Host | None:
        return self._store.get("host", Host)

    def bulletin(self) -> Bulletin | None:
        return self._store.get("bulletin", Bulletin)

    def pin_up(self, item: Host | Bulletin) -> None:
        self._store.put("host" if isinstance(item, Host) else "bulletin", item)

    def tell(self, news: Card | TrialNews) -> None:
        self._store.push("news", news)

    def news(self) -> Iterator[Card | TrialNews]:
        return self._store.drain("news", Card | TrialNews)

    def set_looking(self, visitor: str, looking: bool) -> None:
        if looking:
            self._store.put(f"looking/{visitor}", True)
        else:
            self._store.delete(f"looking/{visitor}")

    def is_anyone_looking(self) -> bool:
        return self._store.has_any("looking/")

    def clear(self) -> None:
        """The host's last word stays, so that visitors who ask late still learn of its end."""
        for prefix in ("bulletin", "news/", "looking/"):
            self._store.delete(prefix)
