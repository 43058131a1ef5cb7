"""The cheap readings of this process."""

import os
import re
import sys
import time
from dataclasses import dataclass

import psutil

from leakguard.failsafe import Fuse
from leakguard.probes.gpu import GpuProbe
from leakguard.probes.malloc import malloc_bytes
from leakguard.probes.tensors import TensorCounter
from leakguard.records.sample import Sample

_STATUS = re.compile(rb"\n(VmRSS|RssAnon|VmSwap|Threads):\s*(\d+)")


@dataclass(frozen=True)
class Memory:
    rss_bytes: int | None = None
    private_bytes: int | None = None
    threads: int | None = None


def read_memory() -> Memory:
    if sys.platform == "linux":
        with open("/proc/self/status", "rb", buffering=0) as file:
            status = {key: int(value) for key, value in _STATUS.findall(file.read())}
        # Sandboxes such as gVisor leave RssAnon out.
        if b"RssAnon" in status:
            private = status[b"RssAnon"] + status.get(b"VmSwap", 0)
            return Memory(status[b"VmRSS"] << 10, private << 10, status[b"Threads"])
    process = psutil.Process()
    memory = process.memory_full_info()
    return Memory(memory.rss, memory.uss, process.num_threads())


def _shm_files() -> int | None:
    return len(os.listdir("/dev/shm")) if os.access("/dev/shm", os.R_OK) else None


class ProcessProbe:
    """Takes samples. A reading that fails is None from then on, and the others go on."""

    def __init__(self, process: str) -> None:
        self._process = process
        self._started = time.monotonic()
        self._tensors = TensorCounter()
        self._gpu = GpuProbe()
        self._psutil = psutil.Process()
        names = ("memory", "malloc", "tensors", "descriptors", "/dev/shm")
        self._fuses = {name: Fuse(f"the reading of {name}") for name in names}

    def sample(self, iteration: int) -> Sample:
        fuses = self._fuses
        tensors = fuses["tensors"](self._tensors.count)
        memory = fuses["memory"](read_memory) or Memory()
        gpu = self._gpu.read()
        return Sample(
            process=self._process,
            pid=os.getpid(),
            iteration=iteration,
            seconds=time.monotonic() - self._started,
            rss_bytes=memory.rss_bytes,
            private_bytes=memory.private_bytes,
            malloc_bytes=fuses["malloc"](malloc_bytes),
            # Zero means that Python's own allocator is switched off.
            python_blocks=sys.getallocatedblocks() or None,
            tensors=tensors,
            descriptors=fuses["descriptors"](self._psutil.num_fds),
            threads=memory.threads,
            shm_files=fuses["/dev/shm"](_shm_files),
            gpu_bytes=gpu.live_bytes,
            gpu_reserved_bytes=gpu.reserved_bytes,
            gpu_tensorflow_bytes=gpu.tensorflow_bytes,
            gpu_process_bytes=gpu.process_bytes,
        )
