"""Decides when to trim what Tune keeps in its driver, and says what was done."""

import weakref
from typing import Any

from leakguard.failsafe import Fuse
from leakguard.fixes.trial_history import Shelf
from leakguard.records.finding import Finding, Fix
from leakguard.tune import internals


class Trimmer:
    def __init__(self, controller: Any) -> None:
        """Without a controller it does nothing. No method raises."""
        self.trimmed = 0
        self._controller = controller and weakref.ref(controller)
        self._trim = Fuse("trimming the history of finished trials")
        self._texts = Fuse("trimming what Tune keeps of its snapshots")
        self._refs = Fuse("releasing the results that Tune is done with")
        self._shelf = controller and self._trim(Shelf)
        # A restored experiment brings its finished trials along.
        for trial in controller.get_trials() if controller else ():
            self.on_end(trial)

    @property
    def active(self) -> bool:
        return self._shelf is not None and not self._trim.blown

    def on_start(self, trial: Any) -> None:
        if self.trimmed:
            Fuse("resuming a finished trial")(internals.unshelve, trial)

    def on_end(self, trial: Any) -> None:
        """Call it between Tune's steps."""
        if self.active and trial.is_finished():
            self._trim(internals.shelve, self._controller(), trial, self._shelf)
            self._texts(internals.forget_encoded_values)
            self.trimmed += self.active

    def tidy(self) -> None:
        """Call it between Tune's steps, about once a second."""
        if self._controller:
            self._texts(internals.forget_encoded_values)
            self._refs(internals.release_old_results, self._controller())

    def fixes(self) -> tuple[Fix, ...]:
        """What has been done for the driver as a whole."""
        action = "moved what Tune keeps of finished trials to a temporary file"
        return (Fix("trial_history", action, times=self.trimmed),) if self.trimmed else ()

    def credit(self, trial: Any, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        """The findings in a trial's results, with what has been done about them."""
        return findings
