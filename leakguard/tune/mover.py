"""The driver's part in giving a trial a fresh process."""

import weakref
from typing import Any

from ray.tune.result import TRAINING_ITERATION

from leakguard.bridge.mailbox import Mailbox
from leakguard.failsafe import Fuse
from leakguard.tune.internals import moves


class Mover:
    def __init__(self, controller: Any, mailbox: Mailbox) -> None:
        self._controller = weakref.ref(controller)
        self._mailbox = mailbox
        self._fuse = Fuse("moving trials to fresh processes")
        self._fuse(moves.never_reuse, controller, lambda trial: self._fuse(self._is_spent, trial))

    def on_start(self, trial: Any) -> None:
        """A request of its last process is void, if a pause or a failure came before it."""
        if trial.run_metadata.last_result.get(TRAINING_ITERATION):
            self._fuse(self._mailbox.forget_move, trial.storage.trial_dir_name)

    def on_save(self, trial: Any) -> None:
        self._fuse(self._move_if_asked, trial)

    def _move_if_asked(self, trial: Any) -> None:
        folder = trial.storage.trial_dir_name
        if (move := self._mailbox.move(folder)) and move.resume:
            moves.resume_elsewhere(self._controller(), trial)

    def _is_spent(self, trial: Any) -> bool:
        folder = trial.storage.trial_dir_name
        if spent := self._mailbox.move(folder) is not None:
            self._mailbox.forget_move(folder)
        return spent
