"""A private Ray that addresses nothing but this machine, for the demo, tests and benchmarks."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock


@contextmanager
def local_only() -> Iterator[None]:
    """Keeps any Ray or wandb that this process or its children start on 127.0.0.1."""
    with tempfile.TemporaryDirectory(prefix="leakguard-", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the cloud metadata addresses who its provider is, even with
        # usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        variables = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # On any platform, this makes the node's address 127.0.0.1.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
        }
        with mock.patch.dict(os.environ, variables):
            os.environ.pop("RAY_ADDRESS", None)
            from ray._private import ray_constants

            # Ray read the variable when it was first imported, which may have been earlier.
            with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
                yield


@contextmanager
def embedded_ray(num_cpus: int = 4, **options: Any) -> Iterator[None]:
    """`num_cpus` counts slots, not cores: four let a trial with two env runners start anywhere."""
    with local_only():
        import ray

        options.setdefault("object_store_memory", 512 << 20)
        _forget_token()
        ray.init(address="local", num_cpus=num_cpus, include_dashboard=False, **options)
        try:
            yield
        finally:
            ray.shutdown()
            _forget_token()


def _forget_token() -> None:
    """A Ray that starts from another home would not find the token that this process has cached.

    Older versions have no tokens.
    """
    from ray import _raylet

    if loader := getattr(_raylet, "AuthenticationTokenLoader", None):
        loader.instance().reset_cache()
