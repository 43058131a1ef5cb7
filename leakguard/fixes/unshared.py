"""Pickles plain data so that nobody can tell it was ever away.

Only what nothing else refers to is pickled. An object of any other class, or one that someone else
could change or compare by identity, stays in memory and is put back in its place.
"""

import io
import pickle
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

_NUMBERS = frozenset({int, float, bool, complex, type(None)})
_TEXTS = frozenset({str, bytes})
_ATOMS = _NUMBERS | _TEXTS
_LONG_TEXT = 1024
_MAX_DEPTH = 32


def reference_counts(values: Iterable[object]) -> list[int]:
    return list(map(sys.getrefcount, values))


ALONE = reference_counts([[]])[0]
"""The count of a value that only its container refers to."""


def pack(dicts: dict[str, dict[Any, Any]]) -> tuple[bytes, tuple[object, ...]]:
    """The pickle, and the objects that stay in memory."""
    found: dict[int, object] = {}
    for each in dicts.values():
        _find_shared(each, found, 0)
    if not found:
        return pickle.dumps(dicts, pickle.HIGHEST_PROTOCOL), ()
    positions = {identity: position for position, identity in enumerate(found)}

    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.positions = positions
    pickler.dump(dicts)
    return file.getvalue(), tuple(found.values())


def unpack(data: bytes, kept: Sequence[object]) -> dict[str, dict[Any, Any]]:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.kept = kept
    dicts: dict[str, dict[Any, Any]] = unpickler.load()
    return dicts


class _Pickler(pickle.Pickler):
    positions: dict[int, int]

    def persistent_id(self, value: object) -> int | None:
        return self.positions.get(id(value))


class _Unpickler(pickle.Unpickler):
    kept: Sequence[object]

    def persistent_load(self, position: int) -> object:
        return self.kept[position]


def _find_shared(container: Any, found: dict[int, object], depth: int) -> None:
    values = container
    if type(container) is dict:
        values = container.values()
        if not _ATOMS.issuperset(map(type, container)):
            found.update((id(key), key) for key in container if type(key) not in _ATOMS)
    if _NUMBERS.issuperset(map(type, values)):
        return
    for value, count in zip(values, reference_counts(values), strict=True):
        kind = type(value)
        if kind in _NUMBERS:
            continue
        if kind in _TEXTS:
            plain = count == ALONE or len(value) < _LONG_TEXT
        elif kind is dict or kind is list or kind is tuple:
            plain = (count == ALONE and depth < _MAX_DEPTH) or (kind is tuple and not value)
            if plain:
                _find_shared(value, found, depth + 1)
        else:
            plain = _is_plain_numpy(value, count == ALONE)
        if not plain:
            found[id(value)] = value


def _is_plain_numpy(value: Any, alone: bool) -> bool:
    numpy, kind = sys.modules.get("numpy"), type(value)
    if numpy is None or kind.__module__ != "numpy":
        return False
    if kind is not numpy.ndarray:
        return issubclass(kind, (numpy.number, numpy.bool_))
    # Ray's arrays are read-only views. A view that can be written to is someone else's data.
    own = value.flags.owndata or not value.flags.writeable
    return alone and own and not value.dtype.hasobject and not weakref.getweakrefcount(value)
