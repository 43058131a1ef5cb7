"""Decides when to trim what Tune keeps in its driver, and says what was done."""

import weakref
from dataclasses import replace
from typing import Any

from leakguard.failsafe import Fuse
from leakguard.fixes.ghosts import Ghosts
from leakguard.fixes.shelf import Shelf
from leakguard.records.finding import Finding, Fix
from leakguard.tune.driver import TRIAL_HISTORY
from leakguard.tune.internals import checkpoints, histories, leftovers, snapshot, trials

_TRIALS = Fix(TRIAL_HISTORY, "moved what Tune keeps of finished trials to a temporary file")
_CHECKPOINTS = Fix(
    "checkpoint_results", "moved the results of kept checkpoints to a temporary file"
)
_STALE_KEYS = Fix("stale_keys", "moved the history of keys no longer reported to a temporary file")
_OLD_RESULTS = Fix("old_results", "released all but the latest result in the driver")


class Trimmer:
    def __init__(self, controller: Any) -> None:
        """Without a controller it does nothing. No method raises."""
        self.trimmed = 0
        self._controller = controller and weakref.ref(controller)
        self._trim = Fuse("trimming the history of finished trials")
        self._texts = Fuse("trimming what Tune keeps of its snapshots")
        self._refs = Fuse("releasing the results that Tune is done with")
        self._loggers = Fuse("trimming what Tune's loggers keep")
        self._running: weakref.WeakSet[Any] = weakref.WeakSet()
        self._acted: set[Fix] = set()
        self._ghosts: Ghosts | None = None
        if controller:
            self._ghosts = self._trim(lambda: Ghosts(Shelf(), self._trim))
        if self._ghosts:
            self._trim(snapshot.stream_snapshots, controller, self._trim)
            self._loggers(leftovers.release_closed_event_files, controller, self._loggers)
            # A restored experiment brings its finished trials along.
            for trial in controller.get_trials():
                self.on_end(trial)

    @property
    def active(self) -> bool:
        return self._ghosts is not None and not self._trim.blown

    def on_start(self, trial: Any) -> None:
        if self._ghosts:
            self._running.add(trial)
            Fuse("running a finished trial again")(histories.unshelve_histories, trial)

    def on_end(self, trial: Any) -> None:
        """Call it between Tune's steps."""
        if self._ghosts and self.active and trial.is_finished():
            self._running.discard(trial)
            self._loggers(leftovers.forget_in_loggers, self._controller(), trial)
            self._trim(self._shelve_finished, trial, self._ghosts)

    def tidy(self) -> None:
        """Call it between Tune's steps, about once a second."""
        if self._controller:
            self._texts(leftovers.forget_encoded_values)
            self._refs(leftovers.release_old_results, self._controller())
        if self._ghosts:
            self._trim(self._shelve_running, self._ghosts)

    def _shelve_finished(self, trial: Any, ghosts: Ghosts) -> None:
        checkpoints.shelve_checkpoint_results(trial, ghosts)
        snapshot.shelve_state(self._controller(), trial, ghosts.shelf)
        histories.shelve_histories(trial, ghosts.shelf)
        trials.shelve_config_and_result(trial, ghosts)
        self.trimmed += 1

    def _shelve_running(self, ghosts: Ghosts) -> None:
        ghosts.tidy()
        for trial in list(self._running):
            if checkpoints.has_many_checkpoints(trial):
                checkpoints.shelve_checkpoint_results(trial, ghosts)
                self._acted.add(_CHECKPOINTS)
            histories.shelve_stale_keys(trial, ghosts.shelf)
            if histories.shelved_keys(trial):
                self._acted.add(_STALE_KEYS)
            if trial.status != trial.RUNNING:
                self._running.discard(trial)

    def fixes(self) -> tuple[Fix, ...]:
        """What has been done for the driver as a whole."""
        finished = [replace(_TRIALS, times=self.trimmed)] if self.trimmed else []
        return (*finished, *(fix for fix in (_CHECKPOINTS, _STALE_KEYS) if fix in self._acted))

    def credit(self, trial: Any, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        """The findings in a trial's results, with what has been done about them.

        They stay leaks: the result is the user's, and the driver still keeps the latest one and
        the name of every key.
        """
        if not findings or not self.active:
            return findings
        return tuple(
            replace(finding, fixes=self._trim(self._fixes_of, trial, finding) or ())
            for finding in findings
        )

    def _fixes_of(self, trial: Any, finding: Finding) -> tuple[Fix, ...]:
        keys, after = finding.items_per_iteration, finding.bytes_per_iteration
        if keys is None or after is None:
            return () if self._refs.blown else (_OLD_RESULTS,)
        if not (shelved := histories.shelved_keys(trial)):
            return ()
        saved = keys * histories.entry_size(trial)[1] * shelved / len(trial.metric_analysis)
        before = after + saved
        return (
            replace(
                _STALE_KEYS, bytes_per_iteration_before=before, bytes_per_iteration_after=after
            ),
        )
