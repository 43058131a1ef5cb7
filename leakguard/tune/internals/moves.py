"""Has Tune go on with a trial in a fresh process."""

from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback
from ray.tune.result import TRAINING_ITERATION
from ray.tune.schedulers import TrialScheduler

from leakguard.tune.internals.controller import each_callback


def actor_of(trial: Any) -> Any:
    return trial.temporary_state.ray_actor


def never_reuse(controller: Any, is_spent: Callable[[Any], object]) -> None:
    """Tune ends the actor of each trial that `is_spent`, instead of keeping it for the next."""
    # The hook is not on the controller itself, whose attributes are saved with the experiment.
    cache, trials = controller._actor_cache, controller._actor_to_trial
    keep = cache.cache_object
    cache.cache_object = lambda key, actor: not is_spent(trials[actor]) and keep(key, actor)


def resume_elsewhere(controller: Any, trial: Any) -> None:
    """Call as a checkpoint has been saved. A scheduler's decision to pause or stop stands.

    The trial becomes pending and not paused, since schedulers keep their own books on pauses.
    """
    saved = trial.run_metadata.checkpoint_manager.latest_checkpoint_result
    iteration = trial.last_result.get(TRAINING_ITERATION)
    if (
        saved is not None
        and saved.metrics.get(TRAINING_ITERATION) == iteration
        and controller._queued_trial_decisions.get(trial.trial_id) == TrialScheduler.CONTINUE
    ):
        del controller._queued_trial_decisions[trial.trial_id]
        controller._schedule_trial_pause(trial, should_checkpoint=False)
        controller._set_trial_status(trial, Trial.PENDING)
        for logger in each_callback(controller):
            if isinstance(logger, JsonLoggerCallback | CSVLoggerCallback):
                _keep_local_file(logger, trial.trial_id)


def _keep_local_file(logger: Any, trial_id: str) -> None:
    """As a trial resumes, a logger puts the last upload of its file over the file itself, and so
    loses the results since. For this once, it does not."""
    hook = vars(logger).setdefault("_restore_from_remote", _Skipper(logger))
    hook.trials.add(trial_id)


class _Skipper:
    def __init__(self, logger: Any) -> None:
        self.trials: set[str] = set()
        self._logger = logger

    def __call__(self, file_name: str, trial: Any) -> None:
        if trial.trial_id not in self.trials:
            type(self._logger)._restore_from_remote(self._logger, file_name, trial)
        self.trials.discard(trial.trial_id)
        if not self.trials:
            del self._logger._restore_from_remote
