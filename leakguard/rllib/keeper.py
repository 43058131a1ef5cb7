"""Keeps a leaking algorithm alive: restarts its env runners, or else has its trial moved."""

import os
from functools import partial
from typing import Any

from leakguard.bridge.checkpoint import request_checkpoint
from leakguard.bridge.storage import SUBFOLDER
from leakguard.bridge.trial import TrialLink
from leakguard.bridge.worker import own_actor
from leakguard.failsafe import Fuse
from leakguard.guard.course import Course
from leakguard.guard.desk import Desk
from leakguard.guard.rescue import Means, Rescue, Save, is_news, nearing
from leakguard.guard.triage import Tight, triage
from leakguard.rllib import internals, moving
from leakguard.rllib.restart import restart_runner
from leakguard.rllib.workers import Workers
from leakguard.settings import Settings

# More than a course remembers, so that its rate is that of single iterations by the end.
_READINGS_IN_SIGHT = 40


class Keeper:
    def __init__(
        self,
        algorithm: Any,
        settings: Settings,
        desk: Desk,
        trial: TrialLink | None,
        workers: Workers,
    ) -> None:
        self._desk = desk
        self._workers = workers
        self._trial = trial
        self._acts = settings.mode == "fix"
        self._rescue = Rescue(desk, trial, self._acts)
        self._fuse = Fuse("restarting env runners")
        self._move_fuse = Fuse("carrying over what RLlib's checkpoints leave out")
        self._restarts = 0
        self._lineup = self._move_fuse(moving.lineup, algorithm)
        if trial and (luggage := trial.take_luggage()):
            moving.unpack_after_restore(algorithm, luggage, self._move_fuse)

    def step(self, algorithm: Any, own: Course, result: dict[str, Any], iteration: int) -> bool:
        """Between two iterations. Returns whether a limit is in sight."""
        courses = {"algorithm": own, **self._workers.courses_in_service()}
        tight = [Tight(name, c, squeeze) for name, c in courses.items() if (squeeze := c.squeeze())]
        if not tight:
            return False
        plan = triage(tight, lambda each: _is_runner(each) and not self._obstacle(each))
        for each in plan.restarts:
            self._fuse(self._restart, algorithm, each, iteration)
            for course in courses.values():
                course.forget_limits(each.course.host)
        save = partial(self._save, algorithm, result, iteration)
        for each in plan.others:
            if not _is_runner(each):
                self._move(algorithm, each, save, iteration)
            elif each.squeeze.readings_left <= 0 and (obstacle := self._obstacle(each)):
                self._rescue.warn(each.course, each.squeeze, obstacle, save)
        return any(each.squeeze.readings_left <= _READINGS_IN_SIGHT + len(tight) for each in tight)

    def _obstacle(self, runner: Tight) -> str | None:
        if not self._acts:
            return 'mode is "observe"'
        if self._fuse.blown:
            return "an earlier restart failed"
        if not runner.course.is_worth_restarting():
            return "a fresh one would be little smaller"
        return None

    def _restart(self, algorithm: Any, runner: Tight, iteration: int) -> None:
        self._restarts += 1
        near = nearing(runner.course, runner.squeeze)
        actor = dict(internals.remote_hosts(algorithm))[runner.process]
        self._workers.take_leave(actor, runner.process, iteration, self._desk.journal)
        if is_news(self._restarts):
            self._desk.journal.notice(
                f"{near}, so it is restarted. Its env's own state starts afresh."
            )
        restart_runner(algorithm, runner.process, iteration)
        self._workers.ask(internals.remote_hosts(algorithm), None)

    def _move(self, algorithm: Any, tight: Tight, save: Save, iteration: int) -> None:
        fill = internals.buffer_fill(algorithm) if tight.process == "algorithm" else None
        stored = fill and algorithm.config.get("store_buffer_in_checkpoints", False)
        # Saving a buffer copies it.
        extra = round(fill.items * (fill.bytes_per_item or 0)) if fill and stored else 0
        if algorithm is own_actor():
            obstacle = moving.state_left_out(algorithm, self._lineup)
        else:
            obstacle = "the algorithm is built inside your own trainable"
        if squeeze := tight.course.squeeze(extra):
            self._rescue.step(tight.course, squeeze, Means(obstacle, save), iteration)

    def _save(self, algorithm: Any, result: dict[str, Any], iteration: int) -> str | None:
        if self._trial and algorithm is own_actor():
            if luggage := self._move_fuse(moving.pack, algorithm, iteration):
                self._trial.leave_luggage(luggage)
            return request_checkpoint(algorithm, result)
        path = os.path.join(algorithm.logdir, SUBFOLDER, "checkpoint")
        os.makedirs(path, exist_ok=True)
        algorithm.save_checkpoint(path)
        return f"A checkpoint of this iteration is in {path}."


def _is_runner(tight: Tight) -> bool:
    return tight.process.startswith("env_runner")
