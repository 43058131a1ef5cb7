"""Moves a finished trial's metric history and saved state out of the driver's memory.

Tune never drops them, and cannot do without them: `get_best_trial` reads the history, and every
snapshot of the experiment writes each trial's state again. So they move to a temporary file, and
stand-ins read back the part that is asked for.
"""

import os
import pickle
import sys
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterator, KeysView, Mapping, MutableMapping
from itertools import accumulate
from typing import Any


def with_shared_keys(value: Any) -> Any:
    """Each result is unpickled with key strings of its own, though all trials have the same."""
    if type(value) is not dict:
        return value
    return {
        sys.intern(key) if type(key) is str else key: with_shared_keys(item)
        for key, item in value.items()
    }


class _Layout(dict[Any, int]):
    """Each metric's position. The trials of a sweep share one."""


class Shelf:
    """A file with no name, which goes when the last stand-in does, or the process."""

    def __init__(self) -> None:
        # /tmp is often held in memory, and /var/tmp is not.
        on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
        self._descriptor, path = tempfile.mkstemp(dir="/var/tmp" if on_disk else None)
        os.unlink(path)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._end = 0
        self._layouts: weakref.WeakValueDictionary[tuple[Any, ...], _Layout]
        self._layouts = weakref.WeakValueDictionary()

    def put_metrics(self, metrics: Mapping[Any, Any]) -> dict[Any, Any]:
        if not metrics:
            return {}
        names = tuple(metrics)
        layout = self._layouts.get(names)
        if layout is None:
            layout = self._layouts[names] = _Layout({name: i for i, name in enumerate(names)})
        pickles = [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in metrics.values()]
        offsets = array("I", accumulate(map(len, pickles), initial=0))
        return ShelvedMetrics(self, layout, self._put(b"".join(pickles)), offsets)

    def put_state(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        data = zlib.compress(pickle.dumps(texts), 1)
        return ShelvedState(self, self._put(data), len(data), len(texts))

    def read(self, start: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, start)

    def _put(self, data: bytes) -> int:
        start = self._end
        if os.pwrite(self._descriptor, data, start) < len(data):
            raise OSError("the disk that holds temporary files is full")
        self._end += len(data)
        return start


class _DictMethods(MutableMapping[Any, Any]):
    """Stands before `dict` among the bases, so that dict's own methods are never reached."""

    __slots__ = ()


class ShelvedMetrics(_DictMethods, dict[Any, Any]):
    """Reads, compares, copies and pickles as the dict it replaces, and becomes it if written to.

    It is a real dict because json and pandas take no other mapping.
    """

    __slots__ = ("_layout", "_offsets", "_shelf", "_start")

    def __init__(self, shelf: Shelf, layout: _Layout, start: int, offsets: "array[int]") -> None:
        self._shelf, self._start, self._offsets = shelf, start, offsets
        self._layout: _Layout | None = layout
        # json's C encoder asks the real dict whether it is empty.
        dict.__setitem__(self, next(iter(layout)), None)

    def thaw(self) -> None:
        """Load everything back, so that changes to the values last."""
        if self._layout is not None:
            dict.update(self, list(self.items()))
            self._layout = None

    def __getitem__(self, name: Any) -> Any:
        if self._layout is None:
            return dict.__getitem__(self, name)
        position = self._layout[name]
        begin, end = self._offsets[position : position + 2]
        return pickle.loads(self._shelf.read(self._start + begin, end - begin))

    def __setitem__(self, name: Any, value: Any) -> None:
        self.thaw()
        dict.__setitem__(self, name, value)

    def __delitem__(self, name: Any) -> None:
        self.thaw()
        dict.__delitem__(self, name)

    def _names(self) -> KeysView[Any]:
        return dict.keys(self) if self._layout is None else self._layout.keys()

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

    def __ior__(self, other: Any) -> "ShelvedMetrics":  # type: ignore[misc]
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[Any, Any]:
        return dict(self.items())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (self.copy(),)


class ShelvedState(tuple[str, ...]):
    """A trial's JSON texts. Tune streams them into its snapshot, so one is in memory at a time."""

    _place: tuple[Shelf, int, int]
    _length: int

    def __new__(cls, shelf: Shelf, start: int, size: int, length: int) -> "ShelvedState":
        state = super().__new__(cls)
        state._place, state._length = (shelf, start, size), length
        return state

    def _load(self) -> tuple[str, ...]:
        shelf, start, size = self._place
        texts: tuple[str, ...] = pickle.loads(zlib.decompress(shelf.read(start, size)))
        return texts

    def __iter__(self) -> Iterator[str]:
        return iter(self._load())

    def __getitem__(self, index: Any) -> Any:
        return self._load()[index]

    def __len__(self) -> int:
        return self._length

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return tuple, (self._load(),)
