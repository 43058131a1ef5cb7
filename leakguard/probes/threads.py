"""How many threads this process computes with."""

import os

from leakguard.probes.tensors import loaded_torch


def compute_threads() -> int | None:
    """torch's own setting, or else what OpenMP and BLAS libraries are told."""
    if (torch := loaded_torch()) is not None:
        return int(torch.get_num_threads())
    told = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(told) if told.isdecimal() else None
