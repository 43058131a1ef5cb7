"""The class that RLlib is given.

RLlib pickles it into every checkpoint, so it is pickled by value and its methods refer to nothing
in leakguard. All the work is behind `_leakguard`, which loads as None without leakguard.
"""

from __future__ import annotations

import copyreg
import pickle
import sys
from typing import Any

from ray import cloudpickle
from ray.rllib.callbacks.callbacks import RLlibCallback

from leakguard.rllib.launcher import Launcher


def _by_value(cls: type) -> tuple[Any, ...]:
    return pickle.loads, (cloudpickle.dumps(cls),)


class _AlsoUnderPickle(type(RLlibCallback)):  # type: ignore[misc]
    """Results hold the class, and plain pickle would look for it by name."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        copyreg.pickle(type(cls), _by_value)


class RLlibLeakGuard(RLlibCallback, metaclass=_AlsoUnderPickle):  # type: ignore[misc]
    """Watches the algorithm's process, its env runners and its Learners."""

    _leakguard = Launcher()

    @classmethod
    def with_settings(cls, **settings: Any) -> type[RLlibLeakGuard]:
        """A subclass with these settings, for `config.callbacks(...)`."""
        members = {
            "_leakguard": cls._leakguard.with_settings(settings),
            "__module__": cls.__module__,
        }
        return type(cls.__name__, (cls,), members)

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        if self._leakguard:
            self._leakguard.start(algorithm)
        super().on_algorithm_init(algorithm=algorithm, **kwargs)

    def on_env_runners_recreated(self, *, algorithm: Any, **kwargs: Any) -> None:
        if self._leakguard:
            self._leakguard.start(algorithm)
        super().on_env_runners_recreated(algorithm=algorithm, **kwargs)

    def on_train_result(self, *, algorithm: Any, result: dict[str, Any], **kwargs: Any) -> None:
        if self._leakguard:
            self._leakguard.step(algorithm, result)
        super().on_train_result(algorithm=algorithm, result=result, **kwargs)


cloudpickle.register_pickle_by_value(sys.modules[__name__])
