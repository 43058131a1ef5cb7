"""All that leakguard knows of Tune's insides."""

import inspect
import json
import pickle
import sys
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import Any

from leakguard.fixes.trial_history import Shelf, ShelvedMetrics, with_shared_keys

_HISTORIES = ("metric_analysis", "metric_n_steps")
_AVERAGES = (0.0,) * 3


def calling_controller() -> Any:
    """The controller that is calling a callback. Tune gives callbacks no way to it."""
    from ray.tune.execution.tune_controller import TuneController

    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == TuneController.__module__:
            return frame.f_locals["self"]
        frame = frame.f_back
    raise LookupError("no TuneController is calling")


def see_results_first(controller: Any, on_result: Callable[[Any, dict[str, Any]], None]) -> None:
    """Loggers listed before the guard must see its keys.

    The list is not reordered, because Tune saves each callback's state by its position.
    """
    callbacks = controller._callbacks
    tell_all = type(callbacks).on_trial_result

    def on_trial_result(**info: Any) -> None:
        on_result(info["trial"], info["result"])
        tell_all(callbacks, **info)

    callbacks.on_trial_result = on_trial_result


def history_size(trial: Any) -> tuple[int, int]:
    """Bytes, and the number of metrics. All have entries of one shape, so one stands for all."""
    analysis, windows = trial.metric_analysis, trial.metric_n_steps
    total = sys.getsizeof(analysis) + sys.getsizeof(windows)
    for name in islice(analysis, 1):
        entry = windows[name]
        # The longest window holds the values, which the others and most statistics refer to.
        values = max(entry.values(), key=len)
        parts = (name, analysis[name], entry, *entry.values(), *values, *_AVERAGES)
        total += len(analysis) * sum(map(sys.getsizeof, parts))
    return total, len(analysis)


def shelve(controller: Any, trial: Any, shelf: Shelf) -> None:
    """Nothing is replaced until all is on the shelf, so a failure leaves the trial whole."""
    from ray.tune.impl.out_of_band_serialize_dataset import out_of_band_serialize_dataset

    metadata = trial.run_metadata
    with out_of_band_serialize_dataset():
        if metadata._cached_json is None and _encodes_as_ray_does():
            metadata._cached_json = _encode(metadata)
        state = trial.get_json_state()
    if not (
        isinstance(state, tuple)
        and state == (trial._state_json, metadata._cached_json)
        and all(isinstance(vars(metadata)[name], dict) for name in _HISTORIES)
        and isinstance(controller._trial_metadata, dict)
        and isinstance(controller._trials_to_cache, set)
    ):
        raise TypeError(
            "this version of Ray keeps its trials in a way that leakguard does not know"
        )
    histories = {name: shelf.put_metrics(getattr(metadata, name)) for name in _HISTORIES}
    controller._trial_metadata[trial.trial_id] = shelf.put_state(state)
    controller._trials_to_cache.discard(trial)
    vars(metadata).update(histories, last_result=with_shared_keys(metadata.last_result))
    metadata.invalidate_cache()
    trial.invalidate_json_state()


def _encode(metadata: Any) -> str:
    """Tune's own text, made several times faster without its indentation and cloudpickle.

    Every trial is encoded once in any case, so this pays for the shelving.
    """
    from ray.tune.utils.serialization import TuneFunctionEncoder

    tunes = TuneFunctionEncoder()
    pickled = tunes.default(deque())

    def default(value: object) -> object:
        if type(value) is deque and set(map(type, value)) <= {float, int, bool}:
            return pickled | {"value": pickle.dumps(value, pickle.HIGHEST_PROTOCOL).hex()}
        return tunes.default(value)

    fields = {name: value for name, value in vars(metadata).items() if name != "_cached_json"}
    return json.dumps(fields, default=default)


@cache
def _encodes_as_ray_does() -> bool:
    from ray.tune.trainable.metadata import _TrainingRunMetadata

    example = _TrainingRunMetadata()
    example.update_metric("metric", 1.0)
    return bool(json.loads(_encode(example)) == json.loads(example.get_json_state()))


def forget_encoded_values() -> None:
    """To log a debug line only once, Tune keeps the text of every window of values it has saved."""
    from ray.util import debug

    for key in list(debug._logged):
        if isinstance(key, str) and key.startswith("tune_func_encode:"):
            debug._logged.discard(key)


def release_old_results(controller: Any) -> None:
    """Tune notes each call to a trial so as to cancel it, and never forgets those that returned.

    Each note is an object ref, which keeps that whole result until the trial's actor ends.
    """
    manager = controller._actor_manager
    pending = manager._actor_task_events.get_futures()
    for futures in manager._tracked_actors_to_task_futures.values():
        futures.intersection_update(pending)


def unshelve(trial: Any) -> None:
    """For a finished trial that runs again, as a scheduler of the user's could make it."""
    for name in _HISTORIES:
        if isinstance(history := getattr(trial, name), ShelvedMetrics):
            history.thaw()


def experiment_storage(controller: Any) -> Any:
    return controller._storage
