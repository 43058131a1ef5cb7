"""Has Tune go on with a trial in a fresh process."""

from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.result import TRAINING_ITERATION
from ray.tune.schedulers import TrialScheduler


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
