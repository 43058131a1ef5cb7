"""One pause: walk the heap inside a time box, and list its large objects."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType

from leakguard.explain import autograd, clock, garbage, origin, peek, roots, standstill
from leakguard.explain.heap import COARSE, FINE, MAX_OBJECTS, Heap
from leakguard.explain.readers import HOST_WEIGHTS, ReaderFor, Weights, without_code
from leakguard.explain.table import Table, tabulate

TIME_BOX = 1.8
"""Seconds. What is left of 2 s goes to describing the holders and letting go of the heap."""

# When each stage must end, as a part of the time box. Time that one leaves goes to the next.
_USER_ENDS, _GARBAGE_ENDS, _LIBRARIES_END = 0.45, 0.6, 0.78
_SMALLEST_USER, _SMALLEST_LIBRARY = 512, 32 * 1024
_MAX_BLOCKS_FOR_GARBAGE = 5 * MAX_OBJECTS  # `gc.get_objects` cannot be interrupted.
_GARBAGE_CLASSES = 64

Roots = Callable[[], Mapping[str, object]]


@dataclass(frozen=True)
class Garbage:
    size: float
    classes: Counter[tuple[str, str]]
    """How many objects of each class it has, by the class's name and owner."""


@dataclass
class Look:
    """Valid only inside `pause()`, since it keeps every object alive."""

    heap: Heap
    table: Table
    places: dict[str, int]
    user_code: list[CodeType]
    numbers: dict[str, int]
    """The whole numbers in the user's variables, one of which may be a limit."""
    garbage: Garbage | None
    """None where there was no time to look for it."""
    is_crowded: bool
    """The user's own objects were too many for the time box."""

    def value(self, path: str) -> object:
        """The first of the objects at a path."""
        return self.heap.objects[self.places[path]]

    def chain(self, path: str) -> list[str]:
        """A path and the paths that lead to it, innermost first."""
        paths = [path]
        while (parent := self.table.entries[paths[-1]].parent) is not None:
            paths.append(parent)
        return paths


@contextmanager
def pause() -> Iterator[None]:
    """Our own allocations must not set off a collection, which would take the evidence away."""
    with standstill.main_thread_held():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def take(
    named: Roots,
    sample_above: int = FINE,
    counting: ReaderFor | None = None,
    weights: Weights = HOST_WEIGHTS,
) -> Look:
    """Measure bytes, or with `counting`, whatever those readers give as an object's size."""
    start = clock.now()
    heap = Heap(counting or weights.reader, sample_above)
    found = roots.discover()
    for boundary in found.boundaries:
        heap.exclude(boundary)
    for group in (roots.preferred(named()), found.user):
        for root in group:
            heap.add_root(root)
        # On a busy machine, finding the roots can take all of this stage's time.
        heap.walk(max(start + _USER_ENDS * TIME_BOX, clock.now() + 0.05 * TIME_BOX))
    smallest: dict[int, float] = dict.fromkeys(heap.roots, 1 if counting else _SMALLEST_USER)
    is_crowded = bool(heap.cut)
    span = None
    if not (counting or is_crowded or sys.getallocatedblocks() > _MAX_BLOCKS_FOR_GARBAGE):
        span = _walk_garbage(heap, start + _GARBAGE_ENDS * TIME_BOX)
    heap.read_with(counting or weights.library_reader, COARSE)
    # Where the user's own objects did not fit, the time that is left goes to naming them.
    for root in () if is_crowded else found.libraries:
        heap.add_root(root)
    heap.walk(start + _LIBRARIES_END * TIME_BOX, without_code)
    for index in heap.roots:
        smallest.setdefault(index, 1 if counting else _SMALLEST_LIBRARY)
    counts = ((root.name.rpartition(".")[2], peek.count(root.value)) for root in found.user)
    numbers = {name: count for name, count in counts if count is not None}

    if weights.graph_node and not counting:
        autograd.add_graphs(heap, weights.graph_node, clock.now() + 0.1 * TIME_BOX)
    heap.add_up()
    table, places = tabulate(heap, smallest, max(start + TIME_BOX, clock.now() + 0.1))
    cycles = None if span is None else _garbage(heap, span)
    return Look(heap, table, places, found.user_code, numbers, cycles, is_crowded)


def _walk_garbage(heap: Heap, deadline: float) -> range:
    """Where the garbage is in the heap."""
    first = len(heap.objects)
    for value in garbage.find(heap.ledger.marks):
        heap.add_stray(value)
    span = range(first, len(heap.objects))
    cut = set(heap.cut)
    heap.walk(deadline, garbage.owned)
    heap.cut = cut  # Garbage is on no path, so the paths are as complete as they were.
    return span


def _garbage(heap: Heap, span: range) -> Garbage:
    types = [type(heap.objects[index]) for index in span]
    classes = {id(cls): cls for cls in types}
    counts = {
        (peek.class_name(classes[key]), origin.of_class(classes[key])): count
        for key, count in Counter(map(id, types)).most_common(_GARBAGE_CLASSES)
    }
    return Garbage(sum(heap.sizes[index] for index in span), Counter(counts))
