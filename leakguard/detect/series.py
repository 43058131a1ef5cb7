"""The verdict on one series: when growth is reported, at what rate, and when it is withdrawn."""

from dataclasses import dataclass
from math import inf, isfinite

from leakguard.detect.history import BLOCKS, History
from leakguard.detect.scale import Scale
from leakguard.detect.steps import Steps
from leakguard.detect.teeth import Teeth
from leakguard.detect.trend import Rise, is_slowing, slope, steady_slope

# The first samples of a run are the least typical, and waiting lets a short sawtooth fall.
_MIN_SAMPLES = BLOCKS + 2
_CALM_BLOCKS = 10
# The rate is averaged over at most this many doublings of the shortest steady window.
_REACH = 3
_MAX_RELAPSES = 4


@dataclass(frozen=True)
class Growth:
    """A signal that is growing now, as a leak would."""

    signal: str
    per_iteration: float
    """In the signal's unit."""
    per_iteration_range: tuple[float, float]
    per_second: float
    """Zero if no time passed between the samples."""
    per_second_range: tuple[float, float]
    since_iteration: int
    """Where the evidence starts."""
    period: int = 1
    """Iterations between rises, for a leak in steps."""
    agreeing: tuple[str, ...] = ()
    """Second signals that rise with it."""


class SeriesJudge:
    """Judges one series, in constant time and space a sample."""

    def __init__(self, signal: str, scale: Scale) -> None:
        self._signal = signal
        self._scale = scale
        self._begin()

    def _begin(self) -> None:
        self._history = History()
        self._steps = Steps(self._scale)
        self._teeth = Teeth()
        self._iteration = self._withdrawn_at = self._next_step_by = -inf
        self._origin = self._value = 0.0
        self._steady: dict[int, Rise] = {}
        self._held: Rise | None = None
        self._peak = -inf
        self._relapses = 0
        self._growth: Growth | None = None

    def add(self, iteration: int, seconds: float, value: float) -> None:
        """An iteration that goes back, as after a restore, starts the series afresh."""
        if iteration == self._iteration or not isfinite(value + seconds):
            return
        if iteration < self._iteration:
            self._begin()
        if not self._history.samples:
            self._origin = value
        value -= self._origin
        change, self._value, self._iteration = value - self._value, value, iteration
        levels = self._history.add(iteration, seconds, value)
        self._teeth.add(value)

        if self._held and self._has_ended(self._held, levels):
            self._withdraw()
        news = False
        for level in range(levels):
            if rise := self._steady_rise(level):
                self._steady[level], news = rise, True
            else:
                self._steady.pop(level, None)
        stepped = self._steps.notice(self._history, change)
        if stepped and stepped.since >= self._withdrawn_at:
            self._hold(stepped, stepped)
            self._next_step_by = iteration + 2 * stepped.period
        elif news and iteration > self._next_step_by:
            self._hold(*_shortest_and_best(self._steady))

    def growth(self) -> Growth | None:
        return self._growth

    def _steady_rise(self, level: int) -> Rise | None:
        history = self._history
        least = max(self._scale.rise, 2 * self._teeth.height)
        if (
            history.blocks(level) < BLOCKS
            or history.samples < _MIN_SAMPLES
            or history.change(level) < least
        ):
            return None
        window = history.window(level)
        since, pace = window.iterations[0], window.pace
        if since < self._withdrawn_at or not (fit := steady_slope(window)):
            return None
        rise = fit.rate * (window.iterations[-1] - since)
        if rise < least or not self._scale.matters(rise, fit.rate, pace, BLOCKS << level):
            return None
        if not self._held and is_slowing(history, level, fit.rate):
            return None
        return Rise(fit.rate, fit.error, pace, since, window.values[0], level)

    def _hold(self, shortest: Rise, best: Rise) -> None:
        if held := self._held:
            # A window coarse enough to blur the steps says nothing against them.
            period = held.period if shortest.level > held.level else 1
            self._held = best._replace(
                since=held.since,
                base=held.base,
                level=min(shortest.level, held.level) if best.period == 1 else best.level,
                period=max(best.period, period),
            )
        else:
            self._held = best._replace(level=shortest.level)
        self._growth = _describe(self._signal, self._held, shortest)

    def _has_ended(self, held: Rise, levels: int) -> bool:
        """Whether the series has given back half of its rise, or is measured to be level."""
        if held.level >= levels:
            return False
        value = self._history.window(held.level).values[-1]
        self._peak = max(self._peak, value)
        if value < (held.base + self._peak) / 2:
            return True
        # Growth that has come back before must stay away for longer.
        for level in range(held.level + self._relapses, levels):
            window = self._history.window(level).part(-_CALM_BLOCKS)
            if len(window.values) < _CALM_BLOCKS or window.iterations[0] < held.since:
                break
            if window.values[-1] - window.values[0] > (
                held.rate / 3 * (window.iterations[-1] - window.iterations[0])
            ):
                continue
            rate, error = slope(window.iterations, window.values)
            still_leaks = self._scale.outpaces_creep(rate - 3 * error, window.pace)
            if rate + 2 * error < held.rate / 3 and not still_leaks:
                return True
        return False

    def _withdraw(self) -> None:
        self._held = self._growth = None
        self._steady.clear()
        self._peak = self._next_step_by = -inf
        # Long windows go on looking steady for a while; only new evidence may reopen the case.
        self._withdrawn_at = self._iteration
        self._relapses = min(self._relapses + 1, _MAX_RELAPSES)


def _shortest_and_best(steady: dict[int, Rise]) -> tuple[Rise, Rise]:
    """The best rate is that of the longest window that still agrees with the present."""
    finest = min(steady)
    shortest = best = steady[finest]
    for level in range(finest + 1, finest + _REACH + 1):
        rise = steady.get(level)
        if rise and abs(rise.rate - shortest.rate) <= 0.2 * rise.rate + shortest.error:
            best = rise
    return shortest, best


def _describe(signal: str, rise: Rise, shortest: Rise) -> Growth:
    # However straight the past, the future is seldom known to better than a few percent.
    margin = min(max(2 * rise.error, 0.05 * rise.rate), rise.rate / 2)
    low, high = min(rise.rate - margin, shortest.rate), max(rise.rate + margin, shortest.rate)
    quick, slow = sorted((rise.pace, shortest.pace))
    timed = quick > 0
    return Growth(
        signal,
        per_iteration=rise.rate,
        per_iteration_range=(low, high),
        per_second=rise.rate / rise.pace if timed else 0.0,
        per_second_range=(low / slow, high / quick) if timed else (0.0, 0.0),
        since_iteration=round(rise.since),
        period=rise.period,
    )
