"""Three looks at the heap, with the user's lines traced between the last two."""

import math
from collections import Counter
from dataclasses import replace
from itertools import pairwise

from leakguard.explain import answer, evidence, guess, look, tf_state
from leakguard.explain.answer import Answer, Lines
from leakguard.explain.cause import Explanation
from leakguard.explain.evidence import Interval, Snapshot
from leakguard.explain.gauges import MallocFlow, Rises
from leakguard.explain.heap import COARSE, FINE
from leakguard.explain.holder import holder_at, reading_at
from leakguard.explain.levels import Levels, baseline
from leakguard.explain.space import Space
from leakguard.explain.tracer import Gauge, Tracer

_UNKNOWN_RATE_SPAN = 2
_EXTENSIONS = 2
_TRACED_HOLDERS = 6


class MemoryStudy:
    def __init__(
        self, space: Space, rate: float | None, roots: look.Roots, period: int, tracer: Tracer
    ) -> None:
        self._space = space
        self._rate = rate if rate is not None and rate > 0 and math.isfinite(rate) else 0.0
        self._roots, self._period, self._tracer = roots, period, tracer
        wanted = space.growth_between_looks / self._rate if self._rate else _UNKNOWN_RATE_SPAN
        # A step and a jump look alike unless each interval has a whole number of periods.
        self._span = period * math.ceil(max(wanted, 2) / period)
        self._extensions_left = _EXTENSIONS
        self._sample_above = FINE
        self._snapshots: list[Snapshot] = []
        self._after_look = Levels()
        self._rises: dict[str, Rises] = {}
        self._keras = Rises(tf_state.keras_objects_named)
        self._malloc = MallocFlow(space.read_in_use)
        self._retry = False

    def is_due(self, iteration: int) -> bool:
        if not self._snapshots or self._retry:
            return True
        return not 0 <= iteration - self._snapshots[-1].iteration < self._span

    def advance(self, iteration: int, is_last: bool) -> Explanation | None:
        if (found := self._advance(iteration, is_last)) is None:
            return None
        return replace(found, causes=tuple(map(self._space.reword, found.causes)))

    def _advance(self, iteration: int, is_last: bool) -> Explanation | None:
        self._stop_tracing()
        if self._snapshots and iteration < self._snapshots[-1].iteration:
            self._snapshots.clear()  # The count has started again, as after a restore.
        if self._retry and not is_last:
            self._snapshots.clear()
            self._sample_above, self._retry = COARSE, False
        before_look = self._space.read_levels()
        rise = self._rise(before_look)
        with look.pause():
            result, gauges = self._look(iteration, rise, is_last)
        if isinstance(result, Answer):
            if result.is_sure or is_last or not self._extensions_left:
                return result.explanation
            self._extensions_left -= 1
            del self._snapshots[1]
            self._span *= 2
        elif result is not None:
            return result
        self._after_look = baseline(before_look, self._space.read_levels())
        self._tracer.start(gauges)
        return None

    def close(self) -> None:
        self._stop_tracing()
        self._snapshots.clear()

    def _rise(self, now: Levels) -> Levels:
        if not self._snapshots:
            return now - now
        return self._snapshots[-1].rise + (now - self._after_look)

    def _look(
        self, iteration: int, rise: Levels, is_last: bool
    ) -> tuple[Answer | Explanation | None, list[Gauge]]:
        seen = look.take(self._roots, self._sample_above, weights=self._space.weights)
        snapshot = Snapshot(iteration, seen.table, seen.garbage, rise)
        snapshots = self._snapshots
        if is_last and snapshots and self._is_too_soon(iteration):
            snapshots.pop()
        snapshots.append(snapshot)
        if len(snapshots) == 1:
            if is_last:
                return guess.from_one_look(seen, self._rate, iteration, self._period), []
            self._retry = seen.is_crowded and self._sample_above == FINE
            return None, []

        intervals = [evidence.between(*pair) for pair in pairwise(snapshots)]
        suspects = evidence.suspects(intervals, seen.table)
        result = None
        if len(snapshots) == 3 or is_last:
            holders = {path: holder_at(seen, path, change) for path, change in suspects.items()}
            if not self._space.has_true_sizes:
                holders = {path: replace(each, native=True) for path, each in holders.items()}
            lines = Lines(
                {path: rises.places for path, rises in self._rises.items()},
                self._keras.places,
                self._malloc,
            )
            result = answer.answer(snapshots, intervals, holders, lines, self._rate)
            expected = self._rate * (iteration - snapshots[0].iteration)
            if not result.explanation.causes and 0 < expected < self._space.growth_between_looks:
                # The window was cut too short to show that nothing grows.
                return guess.from_one_look(seen, self._rate, iteration, self._period), []
            if result.is_sure or is_last or not self._extensions_left:
                return result, []
        return result, self._gauges(seen, list(suspects), intervals[-1])

    def _is_too_soon(self, iteration: int) -> bool:
        """Whether the last interval would be too short to show the growth."""
        shortest = self._span if len(self._snapshots) > 1 else self._period
        return iteration - self._snapshots[-1].iteration < shortest

    def _gauges(self, seen: look.Look, paths: list[str], interval: Interval) -> list[Gauge]:
        gauges: list[Gauge] = []
        for path in paths[:_TRACED_HOLDERS]:
            change = interval.changes.get(path)
            is_large = change is not None and change.size >= 0.02 * interval.named
            reading = reading_at(seen, path) if is_large else None
            if reading is not None:
                earlier = self._rises[path].places if path in self._rises else Counter()
                self._rises[path] = Rises(reading)
                self._rises[path].places.update(earlier)
                gauges.append(self._rises[path])
        if interval.named < 0.7 * interval.grown:
            self._malloc = MallocFlow(self._space.read_in_use)
            gauges.append(self._malloc)
        if interval.rise.keras_objects:
            self._keras = Rises(tf_state.keras_objects_named)
            gauges.append(self._keras)
        return gauges

    def _stop_tracing(self) -> None:
        self._tracer.stop()
        for rises in self._rises.values():
            rises.release()
