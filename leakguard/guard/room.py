"""How far this process is from its limits."""

from functools import cache, partial

from leakguard.failsafe import Fuse
from leakguard.guard.outlook import RayConfig
from leakguard.probes.limits import read_limits
from leakguard.probes.process import read_memory
from leakguard.records.limit import Limit


class Room:
    def __init__(self, process_memory_limit: int | None, ray_config: RayConfig | None) -> None:
        self._process_memory_limit = process_memory_limit
        self._ray_config = (
            cache(partial(Fuse("reading Ray's config"), ray_config)) if ray_config else None
        )

    def limits(self, private_bytes: int | None) -> tuple[Limit, ...]:
        return read_limits(
            self._process_memory_limit,
            private_bytes,
            under_ray=self._ray_config is not None,
            ray_config=self._ray_config() if self._ray_config else None,
        )

    def free_bytes(self) -> int | None:
        limits = self.limits(read_memory().private_bytes)
        return min((limit.free_bytes for limit in limits), default=None)
