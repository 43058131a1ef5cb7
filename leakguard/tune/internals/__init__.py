"""All that leakguard knows of Tune's insides. It holds for Ray 2.50 to 2.61."""

from leakguard.tune.internals.controller import (
    calling_controller,
    experiment_storage,
    see_results_first,
)
from leakguard.tune.internals.histories import history_size

__all__ = ["calling_controller", "experiment_storage", "history_size", "see_results_first"]
