"""Every memory limit that can end this process."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from leakguard.probes.cgroups import limited_cgroups, read_cgroup, read_table
from leakguard.records.limit import Limit

PROCESS_LIMIT = "process_memory_limit"

_NODE = "node"
_RAY_DEFAULTS = {
    "memory_monitor_refresh_ms": 250,
    "memory_usage_threshold": 0.95,
    "min_memory_free_bytes": -1,
}


class _Node(NamedTuple):
    total: int
    available: int
    swap_free: int


def process_limit(size_bytes: int, private_bytes: int) -> Limit:
    return Limit(PROCESS_LIMIT, size_bytes, private_bytes, f"process:{os.getpid()}")


def read_limits(
    under_ray: bool,
    *,
    ray_config: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
    root: Path = Path("/"),
) -> tuple[Limit, ...]:
    """Those that it shares with others, the narrowest first. One that cannot be read is left out.

    `ray_config` is the cluster's `_system_config`, which wins over the `RAY_*` variables.
    """
    limits = []
    from_proc = _node_from_proc(root)
    node = from_proc or _node_from_psutil()
    for path, cgroup in limited_cgroups(root):
        name = "the container's memory limit" if path == "/" else f"the limit of cgroup {path}"
        # The kernel swaps before it kills.
        swap = node.swap_free if node else 0
        if cgroup.swap_room_bytes is not None:
            swap = min(swap, cgroup.swap_room_bytes)
        limits.append(Limit(name, cgroup.limit_bytes + swap, cgroup.used_bytes, cgroup.scope))
    # Ray's monitor runs on Linux only.
    if under_ray and from_proc and (ray := _ray_limit(from_proc, ray_config or {}, environ, root)):
        limits.append(ray)
    if node:
        used = node.total - node.available
        limits.append(Limit("the node's memory", node.total + node.swap_free, used, _NODE))
    return tuple(limits)


def read_usage(root: Path = Path("/")) -> tuple[str, int, int] | None:
    """ "cgroup" or "node", whichever has less memory, with its total and used bytes."""
    node = _node_from_proc(root) or _node_from_psutil()
    scopes = [("node", node.total, node.total - node.available)] if node else []
    scopes += [("cgroup", each.limit_bytes, each.used_bytes) for _, each in limited_cgroups(root)]
    return min(scopes, key=lambda scope: scope[1], default=None)


def _ray_limit(
    node: _Node, config: Mapping[str, object], environ: Mapping[str, str], root: Path
) -> Limit | None:
    refresh, fraction, min_free = (_ray_setting(name, config, environ) for name in _RAY_DEFAULTS)
    if refresh <= 0 or not 0 <= fraction <= 1:
        return None
    total, used, scope = node.total, node.total - node.available, _NODE
    # Ray reads only the top of the mounted hierarchy, so it misses nested limits such as SLURM's.
    top = read_cgroup(root / "sys/fs/cgroup") or read_cgroup(root / "sys/fs/cgroup/memory")
    if top and top.limit_bytes <= total:
        total, used, scope = top.limit_bytes, top.used_bytes, top.scope
    threshold = total * fraction
    if min_free >= 0:
        threshold = max(threshold, total - min_free)
    return Limit("Ray's memory threshold", int(threshold), used, scope)


def _ray_setting(name: str, config: Mapping[str, object], environ: Mapping[str, str]) -> float:
    try:
        return float(str(config.get(name, environ.get(f"RAY_{name}"))))
    except ValueError:
        return _RAY_DEFAULTS[name]


def _node_from_proc(root: Path) -> _Node | None:
    kib = read_table(root / "proc/meminfo")
    if "MemTotal" not in kib or "MemAvailable" not in kib:
        return None
    return _Node(1024 * kib["MemTotal"], 1024 * kib["MemAvailable"], 1024 * kib.get("SwapFree", 0))


def _node_from_psutil() -> _Node | None:
    try:
        memory = psutil.virtual_memory()
        return _Node(memory.total, memory.available, psutil.swap_memory().free)
    except (OSError, RuntimeError, psutil.Error):
        return None
