"""Cycles that nothing refers to, and that the collector has not yet freed.

`gc.collect` would count them, but it runs finalizers at a time that the user did not choose, and
destroys the evidence. So this repeats the collector's own test, and frees nothing.
"""

import gc
import sys
from itertools import chain, compress, islice, repeat, starmap, tee
from operator import is_not, not_
from typing import Any

from leakguard.explain import pages

_NEWEST = 100_000
_MAX_SUSPECTS = 25_000


def newest_objects() -> list[Any]:
    """Garbage is young: the last full collection took whatever was garbage before it."""
    # Holding a tuple that another thread is still building makes that thread raise SystemError.
    # This is one chain of C iterators, so no other thread runs until the tuples are dropped.
    generations = map(reversed, starmap(gc.get_objects, [(0,), (1,), (2,)]))
    newest: Any = islice(chain.from_iterable(generations), _NEWEST)
    del generations
    # The padding pushes the last real objects out of tee's buffer.
    values, probes = tee(chain(newest, repeat(None, 128)))
    del newest
    return list(compress(values, map(is_not, map(type, probes), repeat(tuple))))


def among(candidates: list[Any], reached: pages.Marks) -> list[Any]:
    """The garbage among the candidates that no walk has reached. This empties `candidates`."""
    unreached = (value for value in candidates if not pages.is_marked(reached, id(value)))
    suspects = list(islice(unreached, _MAX_SUSPECTS))
    del unreached
    candidates.clear()
    return list(compress(suspects, map(not_, _alive(suspects))))


def _alive(suspects: list[Any]) -> bytearray:
    """An object lives if it has a reference from outside the group, or one that does reaches it."""
    position = {id(value): index for index, value in enumerate(suspects)}
    _add_tuples(suspects, position)
    suspects.append(object())  # Its count is what being in this list adds to every count.
    outside = list(map(sys.getrefcount, suspects))
    ours = outside.pop()
    suspects.pop()
    for value in suspects:
        for address in map(id, gc.get_referents(value)):
            if address in position:
                outside[position[address]] -= 1
    alive = bytearray(references > ours for references in outside)
    queue = list(compress(range(len(suspects)), alive))
    while queue:
        for address in map(id, gc.get_referents(suspects[queue.pop()])):
            index = position.get(address)
            if index is not None and not alive[index]:
                alive[index] = 1
                queue.append(index)
    return alive


def _add_tuples(suspects: list[Any], position: dict[int, int]) -> None:
    """A tuple that another object refers to is complete, and may be part of a cycle."""
    for value in islice(suspects, 2 * _MAX_SUSPECTS):
        for held in gc.get_referents(value):
            if type(held) is tuple and id(held) not in position and gc.is_tracked(held):
                position[id(held)] = len(suspects)
                suspects.append(held)
