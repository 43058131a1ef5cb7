"""How full an object is, for the types that say so themselves."""

import functools
import queue
from collections import deque
from dataclasses import dataclass
from typing import Any

from leakguard.explain import autograd, peek

_LRU_CACHE: Any = type(functools.lru_cache(len))


@dataclass(frozen=True)
class Fill:
    count: int | None
    """Items, or whatever else goes up as the object takes more in."""
    limit: int | None = None
    noun: str | None = None
    """Set for an object whose insides are its own business, so that paths end at it."""
    unit: str = "items"


def fill_of(value: Any, names: frozenset[str]) -> Fill:
    """`names` is the lineage of the value's type."""
    if "collections.deque" in names:
        return Fill(peek.length(value), deque.__dict__["maxlen"].__get__(value))
    if "queue.Queue" in names or "asyncio.Queue" in names:
        prefix = "" if "queue.Queue" in names else "_"
        held = peek.length(peek.attribute(value, f"{prefix}queue"))
        return Fill(held, _setting(value, f"{prefix}maxsize"), "queue")
    if "multiprocessing.Queue" in names:
        limit = _setting(value, "_maxsize")
        held = peek.length(peek.attribute(value, "_buffer"))
        return Fill(held, limit if limit and limit < 2**31 - 1 else None, "queue")
    if "_queue.SimpleQueue" in names:
        return Fill(queue.SimpleQueue.qsize(value), None, "queue")
    if type(value) is _LRU_CACHE:
        info = _LRU_CACHE.cache_info(value)
        return Fill(info.currsize, info.maxsize, "function cache", "results")
    if "cachetools.Cache" in names:
        held = _setting(value, "_Cache__currsize") or 0
        return Fill(held, _setting(value, "_Cache__maxsize"), "cache")
    if "ray.EpisodeReplayBuffer" in names:
        return _replay_buffer(value, "_num_timesteps")
    if "ray.ReplayBuffer" in names and "ray.MultiAgentReplayBuffer" not in names:
        return _replay_buffer(value, "_num_timesteps_added")
    if "tensorflow.PolymorphicFunction" in names:
        return Fill(len(traces(value)), None, "tf.function", "traces")
    if "tensorflow.Graph" in names:
        return Fill(None, None, "TensorFlow graph")
    if "torch.Tensor" in names:
        return Fill(autograd.graph_age(value), None, "tensor")
    if "numpy.ndarray" in names:
        return Fill(None, None, "array")
    if names & {"pandas.DataFrame", "pandas.Series"}:
        return Fill(None, None, peek.class_name(type(value)))
    return Fill(peek.length(value))


def traces(function: object) -> dict[Any, Any]:
    """The concrete functions of a `tf.function`, oldest first."""
    found = peek.attribute(peek.attribute(function, "_function_cache"), "_primary")
    return found if peek.is_a(found, dict) else {}


def _setting(value: object, name: str) -> int | None:
    return peek.count(peek.attribute(value, name))


def _replay_buffer(buffer: object, counter: str) -> Fill:
    capacity, held = _setting(buffer, "capacity"), _setting(buffer, counter) or 0
    if capacity is not None and _has_evicted(buffer):
        held = capacity  # Whole episodes leave at once, so a full buffer hovers below capacity.
    return Fill(min(held, capacity or held), capacity, "replay buffer", "timesteps")


def _has_evicted(buffer: object) -> bool:
    evicted = _setting(buffer, "_num_episodes_evicted")
    return evicted is not None or peek.attribute(buffer, "_eviction_started") is True
