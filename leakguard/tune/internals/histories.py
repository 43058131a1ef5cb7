"""A trial's `metric_analysis` and `metric_n_steps`, with an entry for every key it reported."""

import sys
from itertools import islice
from typing import Any

from leakguard.fixes.shelf import Shelf
from leakguard.fixes.trial_history import ShelvedMetrics, SplitMetrics, shelved_metrics

HISTORIES = ("metric_analysis", "metric_n_steps")
STALE_KEYS = 256
"""How many keys that a trial no longer reports may stay in memory."""

_AVERAGES = (0.0,) * 3


def history_size(trial: Any) -> tuple[int, int]:
    """Bytes in memory, and the number of metrics."""
    analysis, windows = trial.metric_analysis, trial.metric_n_steps
    name, entry = entry_size(trial)
    in_memory = len(analysis) - shelved_keys(trial)
    tables = sys.getsizeof(analysis) + sys.getsizeof(windows)
    return tables + len(analysis) * name + in_memory * entry, len(analysis)


def entry_size(trial: Any) -> tuple[int, int]:
    """Of a metric's name, and of the rest. All have entries of one shape, so one stands for all."""
    analysis, windows = trial.metric_analysis, trial.metric_n_steps
    for name in islice(analysis, 1):
        entry = windows[name]
        # The longest window holds the values, which the others and most statistics refer to.
        values = max(entry.values(), key=len)
        parts = (analysis[name], entry, *entry.values(), *values, *_AVERAGES)
        return sys.getsizeof(name), sum(map(sys.getsizeof, parts))
    return 0, 0


def shelved_keys(trial: Any) -> int:
    """Of a running trial."""
    analysis = trial.metric_analysis
    return analysis.shelved if type(analysis) is SplitMetrics else 0


def shelve_stale_keys(trial: Any, shelf: Shelf) -> None:
    from ray.tune.utils import flatten_dict

    analysis = trial.metric_analysis
    if (analysis.candidates if type(analysis) is SplitMetrics else len(analysis)) < STALE_KEYS:
        return
    live = flatten_dict(trial.last_result)
    if type(analysis) is not SplitMetrics and len(analysis.keys() - live.keys()) < STALE_KEYS:
        return
    for name, history in _histories(trial).items():
        split = history if type(history) is SplitMetrics else SplitMetrics(shelf, history)
        split.sweep(live)
        setattr(trial.run_metadata, name, split)


def shelve_histories(trial: Any, shelf: Shelf) -> None:
    for name, history in _histories(trial).items():
        if type(history) is SplitMetrics:
            history.sweep(())
        else:
            setattr(trial.run_metadata, name, shelved_metrics(shelf, history))


def unshelve_histories(trial: Any) -> None:
    """For a finished trial that runs again, as a scheduler of the user's could make it."""
    for history in _histories(trial).values():
        if type(history) is ShelvedMetrics:
            history.thaw()


def _histories(trial: Any) -> dict[str, dict[Any, Any]]:
    histories = {name: getattr(trial.run_metadata, name) for name in HISTORIES}
    if not all(isinstance(history, dict) for history in histories.values()):
        raise TypeError("this version of Ray keeps metrics in a way that leakguard does not know")
    return histories
