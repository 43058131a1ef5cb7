"""What the cluster was started with, which can move the point at which Ray kills a worker."""

from collections.abc import Mapping

from ray._private import state

from leakguard.bridge.worker import connection


def system_config() -> Mapping[str, object]:
    """The `_system_config` of `ray.init` or `ray start`. Ray has no public way to it."""
    with connection() as worker:
        config: Mapping[str, object] = state.state.get_system_config() if worker else {}
    return config
