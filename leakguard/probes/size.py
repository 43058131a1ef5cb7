"""The size of a result, in bounded time whatever it holds."""

import sys
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from leakguard.probes.tensors import loaded_torch

MAX_ITEMS = 20_000
"""Visited in one result. What lies beyond is extrapolated."""
MAX_WIDTH = 2_000
MAX_DEPTH = 24

_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_SMALL_ATOM = 256
_EMPTY_TEXT = sys.getsizeof("")
_FLOAT = sys.getsizeof(0.0)

Path = tuple[str, ...]


@dataclass(frozen=True)
class Size:
    bytes: int
    keys: int
    """Values that are not dicts: the columns that Tune would flatten the result to."""
    values: dict[Path, int]
    """Bytes by path, of each container and array, and of the largest plain value of each dict."""
    widths: dict[Path, int]
    """Entries of each nested dict, by path."""
    partial: bool


def measure(result: Mapping[Any, Any]) -> Size:
    walk = _Walk()
    size, keys = walk.mapping(result, (), 0)
    return Size(size, keys, walk.values, walk.widths, walk.partial)


def size_of(value: object) -> int:
    return _Walk().value(value, 0)


class _Walk:
    def __init__(self) -> None:
        self.values: dict[Path, int] = {}
        self.widths: dict[Path, int] = {}
        self.partial = False
        self._seen: set[int] = set()
        self._budget = MAX_ITEMS

    def mapping(self, mapping: Mapping[Any, Any], path: Path, depth: int) -> tuple[int, int]:
        self._seen.add(id(mapping))
        self.widths[path] = len(mapping)
        keys = self._some(mapping, depth)
        values = list(islice(mapping.values(), len(keys)))
        if not keys:
            return sys.getsizeof(mapping), len(mapping)
        size, count = self._keys(keys, depth), len(keys)
        largest, largest_key = 0, None
        # This loop is most of the guard's cost for a result. For an atom, __sizeof__ gives what
        # getsizeof does in a third of the time.
        for key, value in zip(keys, values, strict=False):
            kind = type(value)
            if kind is float and largest:
                size += _FLOAT
            elif kind in _ATOMS and (atom := value.__sizeof__()) < _SMALL_ATOM:
                size += atom
                if atom > largest:
                    largest, largest_key = atom, key
            elif issubclass(kind, dict) and id(value) not in self._seen:
                nested, nested_count = self.mapping(value, _join(path, key), depth + 1)
                size += nested
                count += nested_count - 1
            else:
                self.values[_join(path, key)] = other = self.value(value, depth + 1)
                size += other
        if largest:
            self.values[_join(path, largest_key)] = largest
        scale = len(mapping) / len(keys)
        return sys.getsizeof(mapping) + round(size * scale), round(count * scale)

    def value(self, value: Any, depth: int) -> int:
        kind = type(value)
        if kind in _ATOMS:
            return sys.getsizeof(value)
        if id(value) in self._seen or issubclass(kind, (type, FunctionType, ModuleType)):
            return 0
        self._seen.add(id(value))
        try:
            if issubclass(kind, dict):
                contents = self._all(value, depth) + self._all(value.values(), depth)
            elif issubclass(kind, _SEQUENCES):
                contents = self._all(value, depth)
            elif (data := _array_bytes(value)) is not None:
                return max(sys.getsizeof(value), data)
            elif kind.__dictoffset__:
                contents = self.value(object.__getattribute__(value, "__dict__"), depth + 1)
            else:
                contents = 0
            return sys.getsizeof(value) + contents
        except Exception:
            # The user's own __sizeof__, __len__ or __iter__ failed.
            self.partial = True
            return object.__sizeof__(value)

    def _all(self, items: Collection[Any], depth: int) -> int:
        some = self._some(items, depth)
        return self._items(some, depth) * len(items) // len(some) if some else 0

    def _keys(self, keys: list[Any], depth: int) -> int:
        try:
            text = "".join(keys)
        except TypeError:
            return self._items(keys, depth)
        # Joining visits each key far faster than any call can.
        return len(text) + _EMPTY_TEXT * len(keys) if text.isascii() else self._items(keys, depth)

    def _items(self, items: list[Any], depth: int) -> int:
        kinds = set(map(type, items))
        if kinds == {str}:
            return sum(map(str.__sizeof__, items))
        if kinds <= _ATOMS:
            return sum(map(sys.getsizeof, items))
        return sum(self.value(item, depth + 1) for item in items)

    def _some(self, items: Collection[Any], depth: int) -> list[Any]:
        """As many of the items as the budget allows. With it spent, one stands for all."""
        allowed = max(1, min(MAX_WIDTH, self._budget // 4)) if depth < MAX_DEPTH else 0
        some = list(islice(items, allowed))
        self._budget -= len(some)
        self.partial |= len(some) < len(items)
        return some


def _array_bytes(value: Any) -> int | None:
    numpy, torch = sys.modules.get("numpy"), loaded_torch()
    if numpy is not None and issubclass(type(value), (numpy.ndarray, numpy.generic)):
        return int(value.nbytes)
    if torch is not None and issubclass(type(value), torch.Tensor):
        return int(value.numel() * value.element_size())
    return None


def _join(path: Path, key: object) -> Path:
    if type(key) is str and key.isascii():
        return (*path, key[:80])
    name = (
        str(key)[:80].encode(errors="replace").decode()
        if type(key) in _ATOMS
        else f"<{type(key).__name__}>"
    )
    return (*path, name)
