"""Gives back the GPU memory that torch has cached and no tensor uses."""

from leakguard.probes.gpu import torch_pools
from leakguard.probes.tensors import loaded_torch
from leakguard.records.finding import Fix


def release_gpu_cache() -> Fix | None:
    """None if nothing was released, as in a process that has not started CUDA."""
    pools = torch_pools()
    cached = [index for index, pool in enumerate(pools) if pool.reserved > pool.allocated]
    if not cached:
        return None
    cuda = loaded_torch().cuda
    # It empties the caches of all devices, but can make a context on the current one, which in a
    # new thread is the first. A device with a cache has a context already.
    with cuda.device(cached[0]):
        cuda.empty_cache()
    before, after = (sum(pool.reserved for pool in each) for each in (pools, torch_pools()))
    if after >= before:
        return None
    return Fix(
        "gpu",
        f"released torch's unused cache, from {before / 2**20:,.0f} MiB reserved "
        f"to {after / 2**20:,.0f} MiB",
    )
