"""GPU memory. Nothing here starts CUDA."""

import os

from leakguard.probes.tensors import loaded_torch


def gpu_visible() -> bool:
    """Whether this process could use an NVIDIA GPU. Ray hides those it has not assigned."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and os.path.exists("/dev/nvidiactl")


def gpu_bytes() -> int | None:
    """Bytes in torch's live CUDA tensors. Its cache of freed blocks is left out."""
    torch = loaded_torch()
    if torch is None or not torch.cuda.is_initialized():
        return None
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
