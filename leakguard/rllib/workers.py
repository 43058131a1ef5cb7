"""Asks an algorithm's actors for readings, and never waits for them while training goes on.

A request queues behind the actor's sampling, so its answer is collected at a later iteration.
Requests bypass `foreach_env_runner`, under which any exception would kill the runner.
"""

import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from leakguard.bridge.post import Post
from leakguard.failsafe import logger
from leakguard.guard.journal import Journal
from leakguard.guard.watcher import Reading
from leakguard.records.sample import Sample
from leakguard.rllib import agent
from leakguard.settings import Settings

SECONDS_TO_FINISH = 10.0


class Workers:
    def __init__(self, settings: Settings) -> None:
        self._settings = replace(settings, on_finding=None)
        self.samples: dict[str, Sample] = {}
        """The latest of each actor in service."""
        self._pids: dict[str, int] = {}
        self._pending: dict[Any, str] = {}
        self._failed: set[str] = set()
        self._address = uuid.uuid4().hex
        self._post: Post | None = None

    def ask(self, actors: Iterable[tuple[str, Any]], iteration: int | None) -> None:
        """With no iteration, the guard only moves in."""
        in_service = dict(actors)
        self.samples = {name: s for name, s in self.samples.items() if name in in_service}
        busy = {*self._pending.values(), *self._failed}
        for name, actor in in_service.items():
            if name not in busy:
                self._post = self._post or Post(self._address)
                arguments = name, self._settings, self._address, iteration
                self._pending[actor.__ray_call__.remote(agent.step, *arguments)] = name

    def read_mail(self, journal: Journal) -> None:
        """What their timers have sent, which needs no iteration to end."""
        if self._post:
            self._post.deliver(journal)

    def collect(self, journal: Journal, timeout: float = 0.0) -> None:
        for name, reading in self._answers(timeout):
            pid = reading.sample.pid
            if (earlier := self._pids.setdefault(name, pid)) != pid:
                journal.retire((name, earlier))
                self._pids[name] = pid
            if reading.sample == self.samples.get(name):
                journal.conclude(reading)
            else:
                journal.record(reading)
            self.samples[name] = reading.sample

    def finish(self, actors: Iterable[tuple[str, Any]], journal: Journal) -> None:
        for name, actor in actors:
            if name not in self._failed:
                self._pending[actor.__ray_call__.remote(agent.finish)] = name
        self.collect(journal, SECONDS_TO_FINISH)
        self._pending.clear()
        self.read_mail(journal)

    def _answers(self, timeout: float) -> Iterable[tuple[str, Reading]]:
        if not self._pending:
            return
        requests = list(self._pending)
        ready = set(ray.wait(requests, num_returns=len(requests), timeout=timeout)[0])
        for request in filter(ready.__contains__, requests):
            name = self._pending.pop(request)
            try:
                if (reading := ray.get(request, timeout=1.0)) is not None:
                    yield name, reading
            except RayError as error:
                self.samples.pop(name, None)
                # A dead actor is RLlib's to restart, and is asked again once it is back.
                if isinstance(error, RayTaskError) and not isinstance(error, RayActorError):
                    self._give_up(name, error.cause)

    def _give_up(self, name: str, cause: BaseException) -> None:
        if not self._failed:
            logger.warning(
                "leakguard: %s is no longer watched, and the run goes on. Is leakguard installed "
                "on every node? Cause: %s",
                name,
                f"{type(cause).__name__}: {cause}",
            )
        self._failed.add(name)
