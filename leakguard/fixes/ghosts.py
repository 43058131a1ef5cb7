"""Moves an object's dicts to the shelf, and brings them back whenever they are read.

While they are away the object is a ghost: an instance of a subclass that notices reads. So a reader
gets a real dict, the same one for as long as anyone holds it, and changes to it last.
"""

import sys
import threading
import time
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from functools import cache
from typing import Any

from leakguard.failsafe import Fuse
from leakguard.fixes.shelf import Place, Shelf
from leakguard.fixes.unshared import ALONE, pack, reference_counts, unpack

_AWAY = "_leakguard_away"
_AWAKE = 16
"""Objects that may wait in memory before a read sends another one back."""
_PER_TIDY = 256
# Code that reads every trial at every step must not be slowed, so what it reads stays in memory.
_SHARE_OF_TIME = 0.02
_BURST_SECONDS = 1.0

_Names = tuple[str, ...]
_changing = threading.RLock()


@dataclass(slots=True)
class Away:
    """Where a ghost's dicts are."""

    ghosts: "Ghosts"
    names: _Names
    start: int
    size: int
    kept: tuple[object, ...]
    note: Any = None
    """For anything worked out from the dicts. It goes when they are read, as they may change."""

    def pickled(self) -> bytes:
        """It loads by itself only if nothing is `kept`."""
        return self.ghosts.shelf.read(self.start, self.size)

    def copy(self) -> dict[str, dict[Any, Any]]:
        """The dicts by name, without waking the ghost."""
        return unpack(self.pickled(), self.kept)


class Ghosts:
    def __init__(self, shelf: Shelf, fuse: Fuse) -> None:
        """`fuse` takes the failures of writes that happen during someone's read."""
        self.shelf = shelf
        self._fuse = fuse
        self._waiting: OrderedDict[weakref.ref[Any], tuple[_Names, Place | None]] = OrderedDict()
        self._credit, self._credited_at = _BURST_SECONDS, time.monotonic()

    def shelve(self, owner: object, names: _Names) -> None:
        """If someone else holds one of the dicts, they all go once that one is let go."""
        with _changing:
            if away_of(owner) or weakref.ref(owner) in self._waiting:
                return
            if not self._send(owner, names, None):
                self._waiting[weakref.ref(owner)] = names, None

    def tidy(self, most: int = _PER_TIDY) -> None:
        """Sends back what has been read and let go."""
        with _changing:
            now = time.monotonic()
            earned = _SHARE_OF_TIME * (now - self._credited_at)
            self._credit, self._credited_at = min(self._credit + earned, _BURST_SECONDS), now
            if self._credit <= 0 or not self.shelf.writable:
                return
            started = time.thread_time()
            for _ in range(min(most, len(self._waiting))):
                reference, waiting = self._waiting.popitem(last=False)
                if (owner := reference()) is not None and not self._send(owner, *waiting):
                    self._waiting[reference] = waiting
            self._credit -= time.thread_time() - started

    def _send(self, owner: object, names: _Names, old: Place | None) -> bool:
        """Nothing is removed until all is on the shelf, so a failure leaves the owner whole."""
        if reference_counts([vars(owner)])[0] > ALONE + 1:
            return False
        state = vars(owner)
        present = tuple(name for name in names if type(state.get(name)) is dict)
        if not present:
            return True
        identities = [id(state[name]) for name in present]
        counts = reference_counts(map(state.__getitem__, present))
        if counts != [ALONE - 1 + identities.count(each) for each in identities]:
            return False
        data, kept = pack({name: state[name] for name in present})
        same = old is not None and old[1] == len(data) and self.shelf.read(*old) == data
        place = old if old and same else self.shelf.put(data)
        state[_AWAY] = Away(self, names, *place, kept)
        base: type = type(owner)
        object.__setattr__(owner, "__class__", _ghost_class(base, present))
        for name in present:
            del state[name]
        return True

    def _wake(self, ghost: Any, away: Away) -> None:
        if len(self._waiting) >= _AWAKE:
            self._fuse(self.tidy, 2)
        state = ghost._leakguard_state
        shared: dict[int, dict[Any, Any]] = {}
        dicts = away.copy()
        for name, value in dicts.items():
            state[name] = shared.setdefault(id(value), _with_shared_keys(value))
        object.__setattr__(ghost, "__class__", type(ghost).__base__)
        del state[_AWAY]
        self._waiting[weakref.ref(ghost)] = away.names, (away.start, away.size)


def away_of(owner: object) -> Away | None:
    """None unless it is a ghost."""
    away: Away | None = getattr(owner, _AWAY, None)
    return away


def present_state(ghost: Any) -> dict[str, Any]:
    """The attributes that a ghost has in memory."""
    return {name: value for name, value in ghost._leakguard_state.items() if name != _AWAY}


def _wake(owner: object) -> None:
    with _changing:
        if away := away_of(owner):
            away.ghosts._wake(owner, away)


def _with_shared_keys(value: dict[Any, Any]) -> dict[Any, Any]:
    """Each dict is unpickled with key strings of its own, though all trials have the same."""
    if set(map(type, value)) != {str}:
        return value
    return dict(zip(map(sys.intern, value), value.values(), strict=True))


@cache
def _ghost_class(base: type, names: _Names) -> type:
    def attribute(name: str) -> property:
        def get(ghost: object) -> Any:
            with _changing:
                _wake(ghost)
                return getattr(ghost, name)

        def set_(ghost: object, value: object) -> None:
            with _changing:
                _wake(ghost)
                object.__setattr__(ghost, name, value)

        def delete(ghost: object) -> None:
            with _changing:
                _wake(ghost)
                object.__delattr__(ghost, name)

        return property(get, set_, delete)

    # Properties, and not __getattr__, since Tune reads the status of every trial at every step.
    members = {name: attribute(name) for name in (*names, "__dict__")}
    state = next(vars(each)["__dict__"] for each in base.__mro__ if "__dict__" in vars(each))

    def reduce_ex(ghost: Any, protocol: int) -> Any:
        with _changing:
            _wake(ghost)
            return ghost.__reduce_ex__(protocol)

    extras = {"__slots__": (), "__reduce_ex__": reduce_ex, "_leakguard_state": state}
    return type(base.__name__, (base,), members | extras)
