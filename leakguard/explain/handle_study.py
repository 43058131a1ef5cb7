"""Descriptors, threads or files in /dev/shm that pile up: of what sort, held where, made where."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

from leakguard.explain import answer, growth, look, origin
from leakguard.explain.bytecode import Place
from leakguard.explain.cause import Cause, Explanation
from leakguard.explain.gauges import Survivors
from leakguard.explain.growth import Change
from leakguard.explain.handles import Handle
from leakguard.explain.holder import holder_at
from leakguard.explain.table import Table
from leakguard.explain.tracer import Tracer

_ENOUGH = 3  # New members, since a connection or two may come and go.
_SHORTEST, _LONGEST = 4, 64  # Periods.
_FEWEST_SAMPLES = 16  # Before the answer may be that nothing grew.


class HandleStudy:
    def __init__(self, handle: Handle, roots: look.Roots, period: int, tracer: Tracer) -> None:
        self._handle, self._roots, self._period, self._tracer = handle, roots, period, tracer
        self._began: int | None = None
        self._samples = 0
        self._members: set[str] = set()
        self._table = Table({})
        self._survivors = Survivors(handle.members)

    def is_due(self, iteration: int) -> bool:
        if self._began is None:
            return True
        self._samples += 1
        periods = abs(iteration - self._began) / self._period
        if periods < _SHORTEST:
            return False
        has_waited = periods >= _LONGEST and self._samples >= _FEWEST_SAMPLES
        return has_waited or len(self._handle.members()) >= len(self._members) + _ENOUGH

    def advance(self, iteration: int, is_last: bool) -> Explanation | None:
        self._tracer.stop()
        if self._began is None and not is_last:
            with look.pause():
                self._table = look.take(self._roots, counting=self._handle.reader).table
            self._began, self._members = iteration, set(self._handle.members())
            self._tracer.start([self._survivors])
            return None
        members = set(self._handle.members())
        is_guess = self._began is None or abs(iteration - self._began) < self._period
        if is_guess:
            self._members, self._table = set(), Table({})
        elif len(members) <= len(self._members):
            return Explanation((), None, partial=False)
        with look.pause():
            return self._explain(members - self._members, len(members), is_guess)

    def close(self) -> None:
        self._tracer.stop()

    def _explain(self, new: set[str], total: int, is_guess: bool) -> Explanation:
        makers = self._survivors.makers()
        groups = _by_maker(new, {member: site.place for member, site in makers.items()})
        seen = look.take(self._roots, counting=self._handle.reader)
        changes = growth.changes(self._table, seen.table)
        paths = [path for path in changes if changes[path].size >= 1 and _is_own(path)]
        paths.sort(key=lambda path: -changes[path].size)
        causes = []
        for place, members in groups:
            noun, _ = Counter(map(self._handle.noun, members[:64])).most_common(1)[0]
            cause = Cause(
                kind="descriptor",
                share=len(members) / len(new),
                description=f"{noun}, {len(members):,} new of {total:,} in all",
                owner=None if place is None else origin.USER,
                advice=self._handle.advice,
            )
            path = _closest(paths, changes, len(members))
            if path is not None:
                paths.remove(path)
                holder = holder_at(seen, path, changes[path])
                place = place or next(iter(holder.likely_lines), None)
                # A pool holds no bytes to speak of, but its ceiling decides the verdict.
                full = None if holder.size_when_full is None else 0
                cause = replace(cause, holder=holder.name, owner=holder.owner, bytes_when_full=full)
            causes.append(answer.placed(cause, place))
        unexplained = max(0.0, 1 - sum(cause.share or 0 for cause in causes))
        return Explanation(tuple(causes), unexplained, is_guess or seen.table.partial)


def _by_maker(
    new: set[str], makers: dict[Hashable, Place | None]
) -> list[tuple[Place | None, list[str]]]:
    """The new members by line. Those that came after tracing ended are shared out likewise."""
    traced: dict[Place | None, list[str]] = defaultdict(list)
    for member in sorted(new):
        traced[makers.get(member)].append(member)
    rest = traced.pop(None, [])
    known = sum(map(len, traced.values()))
    groups = [(place, group) for place, group in traced.items() if len(group) >= 0.2 * known]
    groups.sort(key=lambda pair: -len(pair[1]))
    if not groups:
        return [(None, sorted(new))] if new else []
    for position, member in enumerate(rest):
        groups[position % len(groups)][1].append(member)
    return groups


def _is_own(path: str) -> bool:
    """`threading` lists every thread, whoever leaks it."""
    return not path.startswith(("threading.", "concurrent.futures.", "_bootstrap"))


def _closest(paths: list[str], changes: dict[str, Change], wanted: int) -> str | None:
    likely = [path for path in paths if changes[path].size >= 0.3 * wanted]
    return min(likely, key=lambda path: abs(changes[path].size - wanted), default=None)
