"""The part of the guard that lives in each of RLlib's processes."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from leakguard.bridge.system_config import system_config
from leakguard.guard.graph_watch import GraphWatch
from leakguard.guard.watcher import Buffer, Reading, Watcher
from leakguard.rllib import internals
from leakguard.settings import Settings

T = TypeVar("T")

_BUFFER_ADVICE = (
    "if it will not fit, lower the capacity in replay_buffer_config, or store smaller observations"
)


def watch(host: Any, process: str, settings: Settings) -> Watcher:
    reference = weakref.ref(host)

    def of_host(function: Callable[[Any], T], otherwise: T) -> Callable[[], T]:
        return lambda: otherwise if (alive := reference()) is None else function(alive)

    graphs = GraphWatch(
        settings,
        of_host(internals.hook_sites, iter(())),
        of_host(internals.library_optimizers, iter(())),
    )
    read_buffer = of_host(internals.buffer_fill, None)
    return Watcher(
        process,
        settings,
        ray_config=system_config,
        roots=of_host(internals.roots, {}),
        buffer=Buffer("algorithm.local_replay_buffer", _BUFFER_ADVICE, read_buffer),
        graphs=graphs,
    )


# Ray gives each actor a process of its own.
_watcher: Watcher | None = None


def step(host: Any, process: str, settings: Settings, iteration: int | None) -> Reading:
    """Runs in the actor. With no iteration, it only moves in."""
    global _watcher
    if _watcher is None:
        _watcher = watch(host, process, settings)
    return _watcher.peek() if iteration is None else _watcher.step(iteration)


def finish(host: Any) -> Reading | None:
    """Runs in the actor."""
    global _watcher
    watcher, _watcher = _watcher, None
    return watcher.finish() if watcher else None
