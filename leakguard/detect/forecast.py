"""When growth will reach a limit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from leakguard.records.limit import Demand, Limit


@dataclass(frozen=True)
class Forecast:
    seconds_to_limit: float
    seconds_to_limit_range: tuple[float, float]
    limit: Limit
    """The one that is reached first."""


def forecast(limits: Iterable[Limit], demands: Sequence[Demand]) -> Forecast | None:
    """The time until the first limit is reached by all the growth under it; None if none is."""
    reached = [each for limit in limits if (each := _forecast(limit, demands))]
    if not reached:
        return None
    first = min(reached, key=lambda each: each.seconds_to_limit)
    soonest = min(each.seconds_to_limit_range[0] for each in reached)
    latest = min(each.seconds_to_limit_range[1] for each in reached)
    return Forecast(first.seconds_to_limit, (soonest, latest), first.limit)


def overflow(limits: Iterable[Limit], demands: Sequence[Demand]) -> tuple[Limit, int] | None:
    """The limit that growth with a ceiling will overrun most, and by how many bytes.

    None if all of it fits. Leaks are left out: they never fit.
    """
    overruns = [
        (limit, sum(each.bytes_to_go or 0 for each in _under(limit, demands)) - limit.free_bytes)
        for limit in limits
    ]
    return max((each for each in overruns if each[1] > 0), key=lambda each: each[1], default=None)


def _under(limit: Limit, demands: Sequence[Demand]) -> list[Demand]:
    return [demand for demand in demands if limit.scope in demand.scopes]


def _forecast(limit: Limit, demands: Sequence[Demand]) -> Forecast | None:
    likely, fast, slow = [], [], []
    for demand in _under(limit, demands):
        rate, (low, high) = demand.bytes_per_second, demand.bytes_per_second_range
        to_go = inf if demand.bytes_to_go is None else demand.bytes_to_go
        if rate > 0 and to_go > 0:
            likely.append((rate, to_go))
            fast.append((max(high, rate), to_go))
            # A range that reaches down to no growth at all would have no far end.
            slow.append((min(max(low, rate / 10), rate), to_go))
    seconds, soonest, latest = (_seconds_to_use(limit.free_bytes, x) for x in (likely, fast, slow))
    return None if seconds == inf else Forecast(seconds, (soonest, latest), limit)


def _seconds_to_use(room: float, flows: list[tuple[float, float]]) -> float:
    """Each flow is a rate and the bytes after which it stops."""
    if sum(to_go for _, to_go in flows) <= room:
        return inf
    running = sorted(flows, key=lambda flow: flow[1] / flow[0], reverse=True)
    while True:
        seconds = room / sum(rate for rate, _ in running)
        rate, to_go = running.pop()
        if not running or seconds * rate <= to_go:
            return seconds
        room -= to_go
