"""The NVIDIA driver's own account of each GPU. NVML is apart from CUDA, and does not start it."""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar

T = TypeVar("T")

_CUDA = "libcuda.so.1"
_DRIVER_LIBRARIES = re.compile(rb"/libcuda\.so|/libnvidia-e?glcore")


@dataclass(frozen=True)
class Device:
    uuid: str | None
    total_bytes: int | None
    free_bytes: int | None
    bytes_by_pid: dict[int, int | None] | None
    """In a container, these may be the host's pids."""


def cuda_in_use() -> bool:
    """Whether something in this process has loaded the CUDA driver and initialised it."""
    if not _dlopen()(_CUDA.encode(), os.RTLD_LAZY | os.RTLD_NOLOAD):
        return False
    # Until cuInit has been called, this returns an error and does nothing.
    return bool(_library(_CUDA).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def devices() -> list[Device]:
    """All that NVML shows, whatever `CUDA_VISIBLE_DEVICES` says. It takes milliseconds each."""
    if (nvml := _started(os.getpid())) is None:
        return []
    count = _ask(nvml, nvml.nvmlDeviceGetCount)
    if count is None:
        _started.cache_clear()  # Other code has shut NVML down.
        return []
    handles = (_ask(nvml, nvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))
    return [_device(nvml, handle) for handle in handles if handle is not None]


def own_bytes() -> int | None:
    """This process's memory on all GPUs, or None if it does not use CUDA or NVML cannot tell."""
    return _sum_by_pid(devices()).get(os.getpid()) if cuda_in_use() else None


def device_bytes_by_pid() -> dict[int, int] | None:
    """The GPU memory of each process on this node, over all GPUs.

    A process whose memory NVML cannot tell is left out. None stands for no NVML, no GPU, or a
    list in which no process can be recognised, as in a container that is shown the host's pids.
    """
    listed = [device for device in devices() if device.bytes_by_pid is not None]
    found = {pid: size for pid, size in _sum_by_pid(listed).items() if _may_use_a_gpu(pid)}
    is_idle = bool(listed) and not any(device.bytes_by_pid for device in listed)
    return found if found or is_idle else None


@cache
def _library(name: str | None) -> ctypes.CDLL:
    """Each `CDLL` makes a class, even if it fails, and only the collector can free that."""
    return ctypes.CDLL(name)


@cache
def _dlopen() -> Callable[[bytes, int], int | None]:
    function = _library(None).dlopen
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_int), ctypes.c_void_p
    return function


@lru_cache(maxsize=1)
def _started(pid: int) -> Any:
    """pynvml, or None. It goes by pid because a forked child must initialise NVML again."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # Without a driver, this spares us the import.
        import pynvml
    except (OSError, ImportError):
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(nvml: Any, function: Callable[..., T], *arguments: object) -> T | None:
    """Each answer can be refused: under MIG, for a lost GPU, or by a driver that is too old."""
    try:
        return function(*arguments)
    except (nvml.NVMLError, nvml.NVMLLibraryMismatchError):
        return None


def _device(nvml: Any, handle: object) -> Device:
    uuid = _ask(nvml, nvml.nvmlDeviceGetUUID, handle)
    mig = _ask(nvml, nvml.nvmlDeviceGetMigMode, handle)
    # The whole card's free memory says nothing of the slice that a process is confined to.
    is_sliced = mig is not None and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE
    memory = None if is_sliced else _ask(nvml, nvml.nvmlDeviceGetMemoryInfo, handle)
    total, free = (None, None) if memory is None else (memory.total, memory.free)
    compute = _ask(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if compute is None:
        return Device(uuid, total, free, None)
    # A process that both renders and computes is in both lists, each time with all it has.
    graphics = _ask(nvml, nvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    # Some drivers write 0 for what they cannot tell. No context is that small.
    by_pid = {each.pid: each.usedGpuMemory or None for each in (*graphics, *compute)}
    return Device(uuid, total, free, by_pid)


def _sum_by_pid(listed: Iterable[Device]) -> dict[int, int]:
    sums: Counter[int] = Counter()
    unknown = set()
    for device in listed:
        for pid, size in (device.bytes_by_pid or {}).items():
            if size is None:
                unknown.add(pid)
            else:
                sums[pid] += size
    return {pid: size for pid, size in sums.items() if pid not in unknown}


def _may_use_a_gpu(pid: int) -> bool:
    """A pid of the host's can be that of quite another process in this container."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return _DRIVER_LIBRARIES.search(maps.read()) is not None
    except PermissionError:
        return True
    except OSError:
        return False
