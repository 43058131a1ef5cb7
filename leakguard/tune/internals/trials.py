"""The config and the last result of a finished trial."""

from typing import Any

from leakguard.fixes.ghosts import Ghosts

_CONFIGS = ("config", "_Trial__unresolved_config", "evaluated_params")


def shelve_config_and_result(trial: Any, ghosts: Ghosts) -> None:
    if trial.run_metadata.last_result.keys() - {"trial_id"}:
        # An object ref that stands in for the last result until there is one.
        trial._default_result_or_future = None
    # The result goes first, since that of a restored trial may hold the config.
    ghosts.shelve(trial.run_metadata, ("last_result",))
    ghosts.shelve(trial, _CONFIGS)
