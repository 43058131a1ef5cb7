"""Which of a process's containers keeps ever more objects in Ray's object store."""

from dataclasses import dataclass

from leakguard.explain import answer, growth, look, peek
from leakguard.explain.cause import Cause
from leakguard.explain.holder import holder_at
from leakguard.explain.readers import Ledger, Reader, reader_for
from leakguard.explain.table import Table

# A ref pins its object, and so does the buffer under an array that was read from the store.
_PINS = frozenset(("ray.ObjectRef", "ray.SubBuffer"))

ADVICE = (
    "each kept ObjectRef, and each array read from one, pins a whole object in the store: drop "
    "them when you are done, or keep a copy of the part that you need"
)


@dataclass(frozen=True)
class Pinner:
    cause: Cause
    gained: float
    """Pins since the first look."""
    when_full: float | None


def count_pins(roots: look.Roots) -> Table:
    with look.pause():
        return look.take(roots, counting=_reader).table


def find_pinner(roots: look.Roots, before: Table) -> Pinner | None:
    with look.pause():
        return _pinner(look.take(roots, counting=_reader), before)


def _pinner(seen: look.Look, before: Table) -> Pinner | None:
    changes = growth.changes(before, seen.table)
    path = max(changes, key=lambda path: changes[path].size, default=None)
    if path is None or changes[path].size < 1:
        return None
    holder = holder_at(seen, path, changes[path])
    cause = Cause(
        kind="object-store",
        holder=holder.name,
        description=holder.description,
        owner=holder.owner,
        advice=ADVICE,
    )
    cause = answer.placed(cause, next(iter(holder.likely_lines), None))
    return Pinner(cause, changes[path].size, holder.size_when_full)


def _reader(cls: type, ledger: Ledger) -> Reader:
    pins = int(not _PINS.isdisjoint(peek.lineage(cls)))
    return (lambda _: pins), reader_for(cls, ledger)[1]
