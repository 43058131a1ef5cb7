"""Follows a process that can be replaced by a fresh one: when that is due, and what it achieved."""

from collections import deque
from dataclasses import dataclass, replace
from statistics import fmean, median

from leakguard.detect.scale import MIB
from leakguard.guard.case import MEMORY
from leakguard.guard.watcher import Reading
from leakguard.probes.limits import PROCESS_LIMIT, process_limit
from leakguard.records.finding import Finding, Fix, roughly
from leakguard.records.limit import Limit
from leakguard.records.sample import Sample
from leakguard.report.units import size

READINGS_BLIND = 2
"""After a restart on their node, readings of its limits may be from before it."""

_LEAST_GAIN = 32 * MIB
_FAST = MIB // 4
_READINGS_TO_MEASURE = 5
_STRIKES = 3
_ITERATIONS_OF_BACK_OFF = 10


@dataclass(frozen=True)
class Past:
    """What a process hands on to the one that replaces it."""

    findings: tuple[Finding, ...]
    fix: Fix
    fresh_bytes: int
    last_bytes: int
    strikes: int
    """Restarts in a row that gained little."""
    step_bytes: int = 0
    """Of a leak that comes in steps."""


@dataclass(frozen=True)
class Squeeze:
    readings_left: float
    """Until only a reserve is left. It can be negative."""
    limit: Limit
    bytes_a_reading: float
    """What all processes under that limit take from it."""


class Course:
    def __init__(self, process_memory_limit: int | None, past: Past | None = None) -> None:
        self.past = past
        self._helped = True
        self._own_limit = process_memory_limit
        self._first: Sample | None = None
        self._last: Reading | None = None
        self._rises: deque[int] = deque(maxlen=32)
        self._steps: deque[tuple[int, int]] = deque(maxlen=2)
        self._limits: tuple[Limit, ...] = ()
        self._falls: dict[str, deque[float]] = {}
        self._readings = self._limits_read_at = self._stale_until = 0

    @property
    def gained(self) -> int:
        if self._first is None or self._last is None:
            return 0
        return (self._last.sample.private_bytes or 0) - (self._first.private_bytes or 0)

    @property
    def last(self) -> Reading | None:
        return self._last

    @property
    def host(self) -> str:
        return self._last.host if self._last else ""

    @property
    def is_calm(self) -> bool:
        return self._last is not None and self._last.is_calm

    def follow(self, reading: Reading) -> Reading:
        """The same reading, with what is known from this process's earlier lives."""
        sample = reading.sample
        is_new = self._last is None or sample.iteration != self._last.sample.iteration
        if is_new and sample.iteration and sample.private_bytes is not None:
            if self._last and self._last.sample.private_bytes is not None:
                self._rises.append(sample.private_bytes - self._last.sample.private_bytes)
                if self._rises[-1] >= _LEAST_GAIN:
                    self._steps.append((sample.iteration, self._rises[-1]))
            self._readings += 1
            self._note_limits(reading.limits)
            if self._first is None:
                self._first = sample
                self._judge_restart(sample.private_bytes)
            elif self._readings >= _READINGS_TO_MEASURE and (past := self.past):
                rate = (sample.private_bytes - (self._first.private_bytes or 0)) / (
                    sample.iteration - self._first.iteration
                )
                self.past = replace(past, fix=replace(past.fix, bytes_per_iteration_after=rate))
        reading = replace(reading, findings=self._with_past(reading.findings))
        self._last = reading if self._first else None
        return reading

    def forget_limits(self, host: str) -> None:
        """A process on that host has just been replaced."""
        if host == self.host:
            self._limits, self._stale_until = (), self._readings + READINGS_BLIND

    def squeeze(self, extra_bytes: int = 0) -> Squeeze | None:
        """The nearest limit, if this process grows. A checkpoint may need `extra_bytes`."""
        if self._last is None or (rate := self._rate()) <= 0:
            return None
        limits = list(self._limits)
        if self._own_limit:
            used = self._last.sample.private_bytes or 0
            limits.append(process_limit(self._own_limit, used))
        squeezes = (self._squeeze(limit, rate, extra_bytes) for limit in limits)
        return min(squeezes, key=lambda each: each.readings_left, default=None)

    def is_worth_restarting(self) -> bool:
        """A fresh process would be much smaller, and restarts have not been given up."""
        if self._last is None or self.gained < max(_LEAST_GAIN, 2 * self._rate()):
            return False
        if not (past := self.past) or not past.strikes:
            return True
        waited = self._last.sample.iteration - (past.fix.iteration or 0)
        return past.strikes < _STRIKES and waited >= _ITERATIONS_OF_BACK_OFF << (past.strikes - 1)

    def hand_on(self, name: str, action: str, iteration: int) -> Past:
        """Call once the process's last reading has been followed."""
        assert self._first is not None
        assert self._last is not None
        first, last, past = self._first, self._last.sample, self.past
        rate = self.gained / max(last.iteration - first.iteration, 1)
        action = f"{action}, last at {size(last.private_bytes or 0)}"
        fix = Fix(name, action, rate, iteration=iteration, times=past.fix.times + 1 if past else 1)
        findings = tuple(filter(_takes_memory, self._last.findings)) or (_unnamed(last, rate),)
        findings = tuple(
            replace(each, seconds_to_limit=None, seconds_to_limit_range=None, limit=None)
            for each in findings
        )
        # One that lasted only a moment is hardly better than one that freed nothing.
        strikes = past.strikes if past else 0
        if self._readings < _READINGS_TO_MEASURE:
            strikes += 1
        elif self._helped:
            strikes = 0
        fresh, used = first.private_bytes or 0, last.private_bytes or 0
        return Past(findings, fix, fresh, used, strikes, self._step_bytes())

    def _judge_restart(self, private: int) -> None:
        if (past := self.past) and private > (past.fresh_bytes + past.last_bytes) / 2:
            fix = replace(past.fix, action=f"{past.fix.action}, which did not help")
            self.past, self._helped = replace(past, fix=fix, strikes=past.strikes + 1), False

    def _with_past(self, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        """A leak that a restart merely contains stays open, and need not be proved again."""
        if (past := self.past) is None:
            return findings
        if not any(map(_takes_memory, findings)):
            causes = {finding.cause for finding in findings}
            findings += tuple(each for each in past.findings if each.cause not in causes)
        return tuple(with_fix(each, past.fix) if _takes_memory(each) else each for each in findings)

    def _leaks(self) -> list[Finding]:
        return list(filter(_takes_memory, self._last.findings)) if self._last else []

    def _rate(self) -> float:
        """Bytes a reading. A limit can come before a verdict does, so fast growth needs none."""
        recent = list(self._rises)[-8:]
        if len(recent) < 3 or self._last is None:
            return 0.0
        if self._leaks():
            return max(fmean(recent), fmean(self._rises), 1.0)
        will_fit = any(finding.fits for finding in self._last.findings)
        is_steady = min(recent[-4:]) >= _FAST and min(recent) > -median(recent)
        return median(recent) if is_steady and not will_fit else 0.0

    def _step_bytes(self) -> int:
        """Of large rises that recur, however far apart, as those of an evaluation runner do."""
        if len(self._steps) < 2 or self._last is None:
            return self.past.step_bytes if self.past else 0
        (earlier, one), (latest, other) = self._steps
        recurs = self._last.sample.iteration - latest <= 2 * (latest - earlier)
        return min(one, other) if recurs else 0

    def _squeeze(self, limit: Limit, rate: float, extra_bytes: int) -> Squeeze:
        # A look inside takes a few percent, and a leak may come in steps. One jump is no step.
        reserve = max(max(sorted(self._rises)[-2], self._step_bytes()) - rate, 0.0)
        if limit.name == PROCESS_LIMIT:
            reserve += max(0.05 * limit.size_bytes, 16 * MIB)
        else:
            rate = max(rate, median(self._falls.get(limit.name) or (0,)))
            # For peaks inside an iteration. Growth that has taken less than is left is far off.
            margin = max(min(0.02 * limit.size_bytes, rate * self._readings), 192 * MIB)
            reserve += extra_bytes + (margin if self._leaks() else 64 * MIB)
        return Squeeze((limit.size_bytes - limit.used_bytes - reserve) / rate, limit, rate)

    def _note_limits(self, limits: tuple[Limit, ...]) -> None:
        if not limits or self._readings <= self._stale_until:
            return
        earlier = {limit.name: limit.free_bytes for limit in self._limits}
        gap, self._limits_read_at = self._readings - self._limits_read_at, self._readings
        for limit in limits:
            if limit.name in earlier:
                falls = self._falls.setdefault(limit.name, deque(maxlen=7))
                falls.append((earlier[limit.name] - limit.free_bytes) / gap)
        self._limits = limits


def with_fix(finding: Finding, fix: Fix) -> Finding:
    return replace(finding, fixes=(*(f for f in finding.fixes if f.name != fix.name), fix))


def _takes_memory(finding: Finding) -> bool:
    return finding.alarming and finding.signal == MEMORY


def _unnamed(sample: Sample, rate: float) -> Finding:
    return Finding(
        sample.process,
        "leak",
        "unknown",
        "it reached the limit before a look could name the holder: give it more room for one run",
        bytes_per_iteration=rate,
        bytes_per_iteration_range=roughly(rate),
    )
