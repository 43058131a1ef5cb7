"""Adds the forecast to a process's findings, counting its growing neighbours too."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from leakguard.detect import forecast, overflow
from leakguard.failsafe import Fuse
from leakguard.guard.room import Room
from leakguard.probes import neighbours
from leakguard.probes.gpu_limit import read_gpu_limits
from leakguard.probes.paced import Pace
from leakguard.records.finding import Finding
from leakguard.records.limit import Demand, Limit
from leakguard.records.sample import GPU_SIGNALS


@dataclass(frozen=True)
class Claim:
    """A finding, and what it asks of memory from now on."""

    finding: Finding
    bytes_per_second: float = 0.0
    bytes_per_second_range: tuple[float, float] = (0.0, 0.0)
    bytes_to_go: int | None = None


class Outlook:
    def __init__(self, room: Room) -> None:
        self._room = room
        self._gpu_fuse = Fuse("the forecast for the GPU")
        self._gpu_pace = Pace()
        self._gpu_limits: dict[str, Limit] = {}
        self._last = time.monotonic()
        self._published = False

    def apply(self, claims: Sequence[Claim], private_bytes: int | None) -> list[Finding]:
        now = time.monotonic()
        gap, self._last = now - self._last, now
        growing = [claim for claim in claims if claim.bytes_per_second > 0]
        if not growing:
            self.close()
            return [claim.finding for claim in claims]
        limits = self._limits({claim.finding.signal for claim in growing}, private_bytes)
        own = [_demand(claim, limits[claim.finding.signal]) for claim in growing]
        neighbours.publish(own, valid_seconds=max(60.0, 10 * gap))
        self._published = True
        demands = [*own, *neighbours.read_neighbours()]
        return [
            _foresee(claim, limits[claim.finding.signal], demands)
            if claim.bytes_per_second > 0
            else claim.finding
            for claim in claims
        ]

    def _limits(self, signals: set[str], private_bytes: int | None) -> dict[str, Sequence[Limit]]:
        """Those that each signal's growth counts against: the host's or a GPU's, never both."""
        limits: dict[str, Sequence[Limit]] = {}
        if on_host := signals.difference(GPU_SIGNALS):
            limits |= dict.fromkeys(on_host, self._room.limits(private_bytes))
        for signal in signals - on_host:
            if self._gpu_pace.is_due:
                self._gpu_limits = self._gpu_fuse(self._gpu_pace.take, read_gpu_limits) or {}
            limits[signal] = [self._gpu_limits[signal]] if signal in self._gpu_limits else []
        return limits

    def close(self) -> None:
        if self._published:
            self._published = False
            neighbours.withdraw()


def _demand(claim: Claim, limits: Sequence[Limit]) -> Demand:
    scopes = tuple(limit.scope for limit in limits)
    return Demand(claim.bytes_per_second, claim.bytes_per_second_range, scopes, claim.bytes_to_go)


def _foresee(claim: Claim, limits: Sequence[Limit], demands: Sequence[Demand]) -> Finding:
    finding = claim.finding
    if claim.bytes_to_go is not None and limits:
        finding = replace(finding, fits=overflow(limits, demands) is None)
    if not finding.alarming or (coming := forecast(limits, demands)) is None:
        return finding
    return replace(
        finding,
        seconds_to_limit=coming.seconds_to_limit,
        seconds_to_limit_range=coming.seconds_to_limit_range,
        limit=coming.limit.name,
    )
