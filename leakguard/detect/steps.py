"""Growth that comes at regular intervals, such as at each evaluation or checkpoint."""

from typing import NamedTuple

from leakguard.detect.history import History
from leakguard.detect.scale import Scale
from leakguard.detect.trend import Rise, increments

_MIN_STEPS = 4
_KEPT = 8
_ALIKE = 0.75


class _Step(NamedTuple):
    sample: int
    iteration: float
    seconds: float
    before: float
    after: float

    @property
    def size(self) -> float:
        return self.after - self.before


class Steps:
    """Compares a series with itself at the same point of each cycle, which a jump marks.

    Falls mark cycles too, so this also finds a leak under a regular sawtooth.
    """

    __slots__ = ("_falls", "_rises", "_scale")

    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._rises: list[_Step] = []
        self._falls: list[_Step] = []

    def notice(self, history: History, change: float) -> Rise | None:
        """The growth that the newest sample confirms; `change` is from the one before."""
        if abs(change) < self._scale.rise / 16:
            return None
        window = history.window(0)
        moves = sorted(map(abs, increments(window.values)))
        if abs(change) <= 4 * moves[(len(moves) - 1) // 2]:
            return None
        steps = self._rises if change > 0 else self._falls
        steps.append(
            _Step(history.samples, window.iterations[-1], window.seconds[-1], *window.values[-2:])
        )
        del steps[:-_KEPT]
        run = _regular_run([step for step in steps if step.size / change > 0.5])
        return self._rise(run) if len(run) >= _MIN_STEPS else None

    def _rise(self, run: list[_Step]) -> Rise | None:
        first, last, cycles = run[0], run[-1], len(run) - 1
        span = last.iteration - first.iteration
        gain = (last.after - first.after) / cycles
        rate, pace = gain * cycles / span, (last.seconds - first.seconds) / span
        samples = (last.sample - first.sample) // cycles
        if not self._scale.matters(gain * len(run), rate, pace, samples * len(run)):
            return None
        gains = increments([step.after for step in run])
        return Rise(
            rate,
            error=rate * (max(gains) - min(gains)) / gain / cycles,
            pace=pace,
            since=first.iteration - 1,
            base=min(first.before, first.after),
            # Where the ten blocks that tell whether growth has stopped span over two cycles.
            level=(samples // 4).bit_length(),
            period=round(span / cycles) if abs(last.size) > gain / 2 else 1,
        )


def _regular_run(steps: list[_Step]) -> list[_Step]:
    """The last steps that are evenly spaced, with like gains at both their foot and their top."""
    for start in range(len(steps) - _MIN_STEPS + 1):
        run = steps[start:]
        gaps = increments([step.iteration for step in run])
        if min(gaps) < max(0.9 * max(gaps), 2):
            continue
        gains = increments([step.before for step in run]) + increments([s.after for s in run])
        if min(gains) > _ALIKE * max(gains) > 0:
            return run
    return []
