"""What is done when a process that holds the training state nears its limit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from leakguard.failsafe import Fuse
from leakguard.guard.course import Course, Past, Squeeze, with_fix
from leakguard.guard.desk import Desk
from leakguard.guard.journal import source_of
from leakguard.report.units import size

LEAD = 3
"""Readings. One may be on its way, and the next chance to act is another away."""


Save = Callable[[], str | None]
"""Has a checkpoint saved. Returns the words for that, or None if it cannot be."""


class Mover(Protocol):
    """The way to Tune's driver."""

    has_driver: bool

    def ask_to_move(self, resume: bool, pasts: Mapping[str, Past]) -> None:
        """Without `resume`, the actor is only not reused."""


@dataclass(frozen=True)
class Means:
    """What can be done for this trainable at this iteration."""

    obstacle: str | None
    """Why a checkpoint would not hold all of the training state."""
    save: Save | None = None
    is_ready: bool = True
    """A function can be moved only at an iteration for which it has reported a checkpoint."""
    lead: int = LEAD


class Rescue:
    def __init__(self, desk: Desk, mover: Mover | None, acts: bool) -> None:
        self._desk = desk
        self._mover = mover
        self._acts = acts
        self._asked_at: int | None = None
        self._cannot_save = False
        self._warned: set[str] = set()

    def step(self, course: Course, squeeze: Squeeze, means: Means, iteration: int) -> None:
        if course.last is None or squeeze.readings_left > means.lead:
            return
        if _sort_of(course) in self._warned and self._cannot_save:
            return
        if self._asked_at is not None and iteration <= self._asked_at + LEAD:
            return
        obstacle = self._obstacle(course, means)
        if obstacle is None and means.is_ready:
            if means.save is None or means.save():
                self._move(course, squeeze, iteration)
                return
            obstacle, means = "it fails to save a checkpoint", Means(None)
            self._cannot_save = True
        if obstacle and squeeze.readings_left <= LEAD:
            self.warn(course, squeeze, obstacle, means.save)

    def retire(self, course: Course, iteration: int) -> None:
        """The actor ends with this trial, so that the next one starts in a fresh process."""
        if self._asked_at is None and self._mover and course.is_worth_restarting():
            self._mover.ask_to_move(False, {})
            self._note(course, course.hand_on("restart", "replaces the reused actor", iteration))
            self._asked_at = iteration

    def _note(self, course: Course, past: Past) -> None:
        assert course.last is not None
        course.past = past
        findings = tuple(with_fix(finding, past.fix) for finding in past.findings)
        self._desk.journal.set_findings(source_of(course.last), findings)

    def warn(self, course: Course, squeeze: Squeeze, obstacle: str, save: Save | None) -> None:
        """The last words, once for each sort of process."""
        if course.last is None or _sort_of(course) in self._warned:
            return
        self._warned.add(_sort_of(course))
        if self._acts and self._mover and self._asked_at is None and course.is_worth_restarting():
            self._mover.ask_to_move(False, {})
        text = f"{nearing(course, squeeze)}, and cannot be restarted: {obstacle}."
        saved = Fuse("saving a checkpoint")(save) if save and self._acts else None
        self._desk.journal.notice(" ".join(filter(None, (text, saved))))
        self._desk.report_now()

    def _obstacle(self, course: Course, means: Means) -> str | None:
        if not self._acts:
            return 'mode is "observe"'
        if self._mover is None:
            return "it does not run under Tune"
        if not self._mover.has_driver:
            return "only TuneLeakGuard can have Tune resume it in a fresh process"
        if self._asked_at is not None:
            return "Tune went on with it in the same process"
        if means.obstacle is None and not course.is_worth_restarting():
            return "a fresh process would be little smaller"
        return means.obstacle

    def _move(self, course: Course, squeeze: Squeeze, iteration: int) -> None:
        assert self._mover is not None
        assert course.last is not None
        past = course.hand_on("move", "resumes the trial from a checkpoint", iteration)
        self._mover.ask_to_move(True, {course.last.sample.process: past})
        self._asked_at = iteration
        self._note(course, past)
        if is_news(past.fix.times):
            self._desk.journal.notice(
                f"{nearing(course, squeeze)}, so the trial goes on from a checkpoint of iteration "
                f"{iteration} in a fresh process. What no checkpoint holds, such as an env's own "
                "state, starts afresh."
            )


def _sort_of(course: Course) -> str:
    assert course.last is not None
    return course.last.sample.process.partition(":")[0]


def is_news(times: int) -> bool:
    """The first restart is told, and then ever fewer. All are in the records."""
    return times in (1, 10, 100, 1000)


def nearing(course: Course, squeeze: Squeeze) -> str:
    assert course.last is not None
    sample, limit = course.last.sample, squeeze.limit
    held = size(sample.private_bytes or 0)
    return f"{sample.process} holds {held} and nears {limit.name} ({size(limit.free_bytes)} left)"
