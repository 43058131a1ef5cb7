"""Carries findings from trials to Tune's driver, through Ray's key-value store.

Results cannot carry them: their keys are numbers, and a trial's last look comes after its last
result. Printing in the trial cannot either: one cause in many trials must be one message.
"""

import hashlib
import time
from collections.abc import Iterator
from functools import partial

import msgspec
import ray
from ray.experimental import internal_kv

from leakguard.records.finding import Finding

_NAMESPACE = "leakguard"
_put = partial(internal_kv._internal_kv_put, namespace=_NAMESPACE)
_get = partial(internal_kv._internal_kv_get, namespace=_NAMESPACE)
_delete = partial(internal_kv._internal_kv_del, namespace=_NAMESPACE)
_list = partial(internal_kv._internal_kv_list, namespace=_NAMESPACE)


class Listener(msgspec.Struct, frozen=True):
    """The driver's settings that also hold for its trials."""

    ignore: tuple[str, ...]
    output_dir: str | None


class Letter(msgspec.Struct, frozen=True):
    trial: str
    """The name of its folder."""
    sender: str
    findings: tuple[Finding, ...]
    iterations: int
    """Zero until the guard closes."""


class Mailbox:
    """One experiment's, in this Ray job."""

    def __init__(self, experiment_path: str) -> None:
        self._prefix = _digest(f"{ray.get_runtime_context().get_job_id()} {experiment_path}")

    def listen(self, listener: Listener) -> None:
        _put(f"{self._prefix}/listener", msgspec.json.encode(listener))

    def collect(self) -> Iterator[Letter]:
        for key in sorted(_list(f"{self._prefix}/letter/")):
            letter = msgspec.json.decode(_get(key), type=Letter)
            _delete(key)
            yield letter

    def close(self) -> None:
        _delete(self._prefix, del_by_prefix=True)

    def listener(self) -> Listener | None:
        data = _get(f"{self._prefix}/listener")
        return None if data is None else msgspec.json.decode(data, type=Listener)

    def send(self, letter: Letter) -> None:
        key = f"{self._prefix}/letter/{letter.trial}/{time.time_ns():020}"
        _put(key, msgspec.json.encode(letter))

    def claim(self, topic: str) -> bool:
        """True for the first of the experiment's trials to ask. For when no driver listens."""
        existed = _put(f"{self._prefix}/claim/{_digest(topic)}", b"", overwrite=False)
        return not existed


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
