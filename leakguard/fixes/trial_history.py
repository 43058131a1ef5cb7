"""Stand-ins for a trial's metric history, which read from the shelf the entry that is asked for.

Tune never drops a history, and cannot do without it: `get_best_trial` reads one entry of each.
"""

import pickle
import struct
import weakref
from collections.abc import Container, ItemsView, Iterator, KeysView, Mapping, MutableMapping
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from leakguard.fixes.shelf import Shelf

_BOUNDS = struct.Struct("2Q")
_BATCH = 64

_S = TypeVar("_S", bound="StandIn")


class _DictMethods(MutableMapping[Any, Any]):
    """Stands before `dict` among the bases, so that dict's own methods are never reached."""

    __slots__ = ()


class StandIn(_DictMethods, dict[Any, Any]):
    """Reads, compares, copies and pickles as the dict it replaces.

    It is a real dict because json and pandas take no other mapping.
    """

    __slots__ = ()

    def _names(self) -> KeysView[Any]:
        return dict.keys(self)

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names())

    def __reversed__(self) -> Iterator[Any]:
        return iter(list(self)[::-1])

    def __len__(self) -> int:
        return len(self._names())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __ior__(self: _S, other: Any) -> _S:  # type: ignore[misc]
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def popitem(self) -> tuple[Any, Any]:
        """The last one, as a dict gives."""
        for name in reversed(self):
            return name, self.pop(name)
        raise KeyError("popitem(): dictionary is empty")

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (self.copy(),)


class _Layout(dict[Any, int]):
    """Each metric's position. The trials of a sweep share one."""


_layouts: "weakref.WeakValueDictionary[tuple[Any, ...], _Layout]" = weakref.WeakValueDictionary()


def shelved_metrics(shelf: Shelf, metrics: Mapping[Any, Any]) -> dict[Any, Any]:
    if not metrics:
        return {}
    names = tuple(metrics)
    if (layout := _layouts.get(names)) is None:
        layout = _layouts[names] = _Layout({name: i for i, name in enumerate(names)})
    pickles = [_dumps(value) for value in metrics.values()]
    count = len(pickles) + 1
    offsets = struct.pack(f"{count}Q", *accumulate(map(len, pickles), initial=8 * count))
    start, _ = shelf.put(offsets + b"".join(pickles))
    return ShelvedMetrics(shelf, layout, start)


class ShelvedMetrics(StandIn):
    """The history of a finished trial. It becomes the dict it replaces if it is written to."""

    __slots__ = ("_layout", "_shelf", "_start")

    def __init__(self, shelf: Shelf, layout: _Layout, start: int) -> None:
        self._shelf, self._start = shelf, start
        self._layout: _Layout | None = layout
        # json's C encoder asks the real dict whether it is empty.
        dict.__setitem__(self, next(iter(layout)), None)

    def thaw(self) -> None:
        """Load everything back, so that changes to the values last."""
        if self._layout is not None:
            dict.update(self, list(self.items()))
            self._layout = None

    def _names(self) -> KeysView[Any]:
        return dict.keys(self) if self._layout is None else self._layout.keys()

    def __getitem__(self, name: Any) -> Any:
        if self._layout is None:
            return dict.__getitem__(self, name)
        bounds = self._shelf.read(self._start + 8 * self._layout[name], _BOUNDS.size)
        begin, end = _BOUNDS.unpack(bounds)
        return pickle.loads(self._shelf.read(self._start + begin, end - begin))

    def __setitem__(self, name: Any, value: Any) -> None:
        self.thaw()
        dict.__setitem__(self, name, value)

    def __delitem__(self, name: Any) -> None:
        self.thaw()
        dict.__delitem__(self, name)


class _Batch(NamedTuple):
    """Where some entries are. They share it, so that each costs only its name."""

    start: int
    size: int


class SplitMetrics(StandIn):
    """The history of a trial with ever-new keys: those it no longer reports are on the shelf.

    Tune changes entries in place, so asking for one by name brings it back into memory.
    """

    __slots__ = ("_candidates", "_shelf", "shelved")

    def __init__(self, shelf: Shelf, metrics: Mapping[Any, Any]) -> None:
        dict.update(self, metrics.items())
        self._shelf = shelf
        self._candidates: dict[Any, _Batch | None] = dict.fromkeys(metrics)
        self.shelved = 0

    @property
    def candidates(self) -> int:
        """Entries in memory that a sweep would look at."""
        return len(self._candidates)

    def sweep(self, live: Container[Any]) -> None:
        """Shelves the entries whose names are not `live`."""
        stale = [name for name in self._candidates if name not in live]
        for begin in range(0, len(stale), _BATCH):
            self._shelve(stale[begin : begin + _BATCH])
        self._candidates = dict(self._candidates)

    def _shelve(self, names: list[Any]) -> None:
        fresh = {name: _dumps(self[name]) for name in names if self._candidates[name] is None}
        batch = _Batch(*self._shelf.put(_dumps(fresh))) if fresh else None
        for name in names:
            old = self._candidates.pop(name)
            # A key that has come back will come back again, so it stays in memory.
            if old is None or _dumps(self[name]) == _dumps(self._load(old, name)):
                dict.__setitem__(self, name, old or batch)
                self.shelved += 1

    def _load(self, batch: _Batch, name: Any) -> Any:
        return pickle.loads(pickle.loads(self._shelf.read(*batch))[name])

    def peek(self, name: Any) -> Any:
        """An entry, or a copy of one that is on the shelf."""
        value = dict.__getitem__(self, name)
        return self._load(value, name) if type(value) is _Batch else value

    def items(self) -> Any:
        return _PeekedItems(self)

    def __getitem__(self, name: Any) -> Any:
        value = dict.__getitem__(self, name)
        if type(value) is _Batch:
            batch, value = value, self._load(value, name)
            dict.__setitem__(self, name, value)
            self._candidates[name] = batch
            self.shelved -= 1
        return value

    def __setitem__(self, name: Any, value: Any) -> None:
        self.shelved -= type(dict.get(self, name)) is _Batch
        dict.__setitem__(self, name, value)
        self._candidates[name] = None

    def __delitem__(self, name: Any) -> None:
        self.shelved -= type(dict.pop(self, name)) is _Batch
        self._candidates.pop(name, None)


class _PeekedItems(ItemsView[Any, Any]):
    _mapping: SplitMetrics

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((name, self._mapping.peek(name)) for name in self._mapping)


def _dumps(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
