"""The guard that Tune's driver sends into each trial's process."""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray.tune.result import RESULT_DUPLICATE
from ray.tune.trainable.function_trainable import FunctionTrainable

from leakguard.bridge.link import ClusterLink
from leakguard.bridge.system_config import system_config
from leakguard.bridge.trial import TrialLink, trial_storage
from leakguard.failsafe import Fuse
from leakguard.fixes.gpu_cache import release_gpu_cache
from leakguard.guard.desk import Desk
from leakguard.guard.pacer import Pacer
from leakguard.guard.vigil import Rank, Vigil
from leakguard.guard.watcher import Reading, Watcher
from leakguard.probes.malloc import malloc_bytes
from leakguard.probes.process import read_memory
from leakguard.records.format import FixLine
from leakguard.settings import Settings

_ACROSS_TRIALS = "it outlives its trial, and piles up in the reused actor"

_fuse = Fuse("watching the trial from inside")
_insider: "_Insider | None" = None


def move_in(trainable: Any, trial_id: str, settings: Settings) -> None:
    """Runs in the actor before each trial's first step, also when the actor is reused."""
    algorithms = sys.modules.get("ray.rllib.algorithms.algorithm")
    if algorithms and isinstance(trainable, algorithms.Algorithm):
        _fuse(_adopt, trainable, settings)
    else:
        _fuse(_begin, trainable, trial_id, settings)


def _adopt(algorithm: Any, settings: Settings) -> None:
    """Only RLlib's guard knows a replay buffer from a leak. It adds no keys when it comes so."""
    from leakguard.rllib.launcher import adopt

    if session := adopt(algorithm, settings):
        _before(type(algorithm), "log_result", lambda _, result: session.step(dict(result)))


def _begin(trainable: Any, trial_id: str, settings: Settings) -> None:
    global _insider
    _insider = _insider or _Insider(trainable, settings)
    _insider.begin(trial_id, trial_storage(trainable))


def _before(owner: Any, name: str, action: Callable[..., object]) -> None:
    """An actor's class is Ray's own subclass, so nothing that the user pickles is changed."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _fuse(action, *args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, guarded)


class _Insider:
    """One watcher serves all of an actor's trials, so that it sees what each leaves to the next."""

    def __init__(self, trainable: Any, settings: Settings) -> None:
        self._settings = settings
        self._trainable = weakref.ref(trainable)
        self._is_function = isinstance(trainable, FunctionTrainable)
        self._desk: Desk | None = None
        self._last: Reading | None = None
        self._watch_afresh("")
        self._link = ClusterLink()
        self._vigil = Vigil(
            "",
            settings,
            self._record,
            ray_config=system_config,
            link=self._link,
            roots=self._roots,
            rank=Rank.IN_TRIAL,
        )
        _before(type(trainable), "cleanup", self._close)
        if self._is_function:
            from ray.train._internal.session import get_session

            # On the function's own thread, where its lines can be traced.
            _before(get_session(), "_report_training_result", self._step_function)
        else:
            _before(type(trainable), "log_result", self._step)

    def _roots(self) -> dict[str, object]:
        return {} if self._is_function else {"self": self._trainable()}

    def _watch_afresh(self, process: str) -> None:
        self._watcher = Watcher(
            process, self._settings, ray_config=system_config, roots=self._roots
        )
        self._pacer = Pacer(self._sample)
        self._trials = self._bytes_at_start = 0

    def begin(self, trial_id: str, storage: Any) -> None:
        process, reused = f"trial:{trial_id}", self._desk is not None
        if self._desk:
            self._end_trial()
        self._trials += 1
        self._bytes_at_start = _bytes_in_use()
        self._watcher.process = self._vigil.process = process
        self._vigil.end_iteration()
        self._desk = Desk(self._settings, "trial", TrialLink(storage, trial_id))
        if reused and self._settings.mode == "fix" and (fix := release_gpu_cache()):
            self._desk.journal.add(FixLine(process, self._watcher.peek().sample.pid, fix))

    def _end_trial(self) -> None:
        """What the trial leaked stands against it, even if its end has freed it all."""
        desk, self._desk = self._desk, None
        last, self._last = self._last, None
        if desk and last and (last.findings or self._watcher.is_looking):
            peak = last.sample.malloc_bytes or last.sample.private_bytes or 0
            if _bytes_in_use() < (self._bytes_at_start + peak) / 2 < peak - (4 << 20):
                self._watcher.close()
                self._watch_afresh("")
        if desk:
            desk.close(self._pacer.steps)

    def _step_function(self, reported: Any) -> None:
        if RESULT_DUPLICATE not in reported.metrics:
            self._step()

    def _step(self, *args: Any, **kwargs: Any) -> None:
        if self._desk and not self._vigil.is_outranked:
            self._pacer.step()
        self._vigil.end_iteration()

    def _sample(self) -> None:
        self._last = reading = self._watcher.step(self._pacer.steps)
        self._vigil.known = reading.findings
        self._record(self._with_reuse(reading))

    def _with_reuse(self, reading: Reading) -> Reading:
        if self._trials < 3 or not reading.findings:
            return reading
        findings = tuple(
            replace(each, advice=f"{each.advice}; {_ACROSS_TRIALS}") if each.alarming else each
            for each in reading.findings
        )
        return replace(reading, findings=findings)

    def _record(self, reading: Reading) -> None:
        if desk := self._desk:
            desk.journal.record(reading)

    def _close(self, trainable: Any) -> None:
        self._vigil.close()
        if desk := self._desk:
            self._desk = None
            last = self._watcher.finish()
            desk.journal.conclude(last and self._with_reuse(last))
            desk.close(self._pacer.steps)


def _bytes_in_use() -> int:
    return malloc_bytes() or read_memory().private_bytes or 0
