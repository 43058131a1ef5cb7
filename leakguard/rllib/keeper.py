"""Keeps a leaking algorithm alive: restarts its env runners, or else has its trial moved."""

import os
from typing import Any

from leakguard.bridge.checkpoint import request_checkpoint
from leakguard.bridge.storage import SUBFOLDER
from leakguard.bridge.trial import TrialLink
from leakguard.failsafe import Fuse
from leakguard.guard.course import Course, Squeeze
from leakguard.guard.desk import Desk
from leakguard.guard.rescue import LEAD, Means, Rescue, is_news, nearing
from leakguard.probes.limits import PROCESS_LIMIT
from leakguard.rllib import internals
from leakguard.rllib.restart import restart_runner
from leakguard.rllib.workers import Workers
from leakguard.settings import Settings

_Tight = tuple[str, Course, Squeeze]


class Keeper:
    def __init__(
        self, settings: Settings, desk: Desk, trial: TrialLink | None, workers: Workers
    ) -> None:
        self._desk = desk
        self._workers = workers
        self._in_trial = trial is not None
        self._acts = settings.mode == "fix"
        self._rescue = Rescue(desk, trial, self._acts)
        self._fuse = Fuse("restarting env runners")
        self._restarts = 0

    def step(self, algorithm: Any, own: Course, result: dict[str, Any], iteration: int) -> None:
        """Between two iterations."""
        courses = {"algorithm": own, **self._workers.courses_in_service()}
        tight = [(name, c, squeeze) for name, c in courses.items() if (squeeze := c.squeeze())]
        if not tight:
            return
        # Of those that fill one node, the one that has gained most goes first.
        tight.sort(key=lambda each: (max(round(each[2].readings_left), LEAD), -each[1].gained))
        runners = [each for each in tight if each[0].startswith("env_runner")]
        if self._restart_some(algorithm, runners, tight, iteration):
            own.forget_limits()
        for name, course, _ in tight:
            if name.startswith("env_runner"):
                continue
            fill = internals.buffer_fill(algorithm) if name == "algorithm" else None
            stored = fill and algorithm.config.get("store_buffer_in_checkpoints", False)
            # Saving a buffer copies it.
            extra = round(fill.items * (fill.bytes_per_item or 0)) if fill and stored else 0
            if (squeeze := course.squeeze(extra)) and squeeze.readings_left <= LEAD:
                means = Means(
                    internals.state_left_out(algorithm), lambda: self._save(algorithm, result)
                )
                self._rescue.step(course, squeeze, means, iteration)

    def _restart_some(
        self, algorithm: Any, runners: list[_Tight], all_tight: list[_Tight], iteration: int
    ) -> bool:
        """One an iteration, begun early enough for all to have their turn; more only if urgent."""
        able = [each for each in runners if self._may_restart(each, all_tight)]
        due = any(_cannot_wait(each, rank) for rank, each in enumerate(able))
        for rank, (name, course, squeeze) in enumerate(able if due else ()):
            urgent = squeeze.limit.name == PROCESS_LIMIT and squeeze.readings_left < 1
            if rank == 0 or urgent:
                self._fuse(self._restart, algorithm, name, course, squeeze, iteration)
        for _, course, squeeze in () if due else runners:
            if squeeze.readings_left <= 0 and not (self._acts and course.is_worth_restarting()):
                why = "a fresh one would be little smaller" if self._acts else 'mode is "observe"'
                self._rescue.warn(course, squeeze, why, None)
        return due

    def _may_restart(self, runner: _Tight, all_tight: list[_Tight]) -> bool:
        _, course, squeeze = runner
        most = max(
            each[1].gained for each in all_tight if each[2].limit.scope == squeeze.limit.scope
        )
        matters = squeeze.limit.name == PROCESS_LIMIT or course.gained >= most / 4
        return self._acts and not self._fuse.blown and matters and course.is_worth_restarting()

    def _restart(
        self, algorithm: Any, name: str, course: Course, squeeze: Squeeze, iteration: int
    ) -> None:
        self._restarts += 1
        text = f"{nearing(course, squeeze)}, so it is restarted. Its env's own state starts afresh."
        actor = dict(internals.remote_hosts(algorithm))[name]
        self._workers.take_leave(actor, name, iteration, self._desk.journal)
        if is_news(self._restarts):
            self._desk.journal.notice(text)
        restart_runner(algorithm, name, iteration)
        self._workers.ask(internals.remote_hosts(algorithm), None)

    def _save(self, algorithm: Any, result: dict[str, Any]) -> str | None:
        if self._in_trial:
            return request_checkpoint(algorithm, result)
        path = os.path.join(algorithm.logdir, SUBFOLDER, "checkpoint")
        os.makedirs(path, exist_ok=True)
        algorithm.save_checkpoint(path)
        return f"A checkpoint of this iteration is in {path}."


def _cannot_wait(runner: _Tight, rank: int) -> bool:
    """Whether it would be too late for its turn. One restart makes room for a whole node."""
    squeeze = runner[2]
    return squeeze.readings_left <= LEAD + (rank if squeeze.limit.name == PROCESS_LIMIT else 0)
