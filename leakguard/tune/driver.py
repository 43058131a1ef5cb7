"""Tells what Tune itself keeps for each finished trial from any other growth of its driver."""

from dataclasses import replace

from leakguard.detect import DRIVER_BYTES, Growth, SeriesJudge
from leakguard.guard.case import MEMORY, claim_of
from leakguard.guard.outlook import Claim
from leakguard.records.finding import Finding

_FEW_TRIALS = 20


class TrialCost:
    def __init__(self, total_trials: int | None) -> None:
        self.finished = 0
        self.trimming = False
        self._total = total_trials
        self._judge = SeriesJudge("driver_bytes", DRIVER_BYTES)

    def add(self, seconds: float, private_bytes: int | None) -> None:
        """A trial has finished."""
        self.finished += 1
        if private_bytes is not None:
            self._judge.add(self.finished, seconds, private_bytes)

    def revise(self, claims: list[Claim]) -> list[Claim]:
        """What a look finds in the user's code stands. The rest is the cost of the trials."""
        growth = self._judge.growth()
        if not claims and not growth:
            return claims
        users = [c for c in claims if c.finding.owner == "user" or c.finding.signal != MEMORY]
        tunes = [claim for claim in claims if claim not in users]
        if growth is None or not tunes:
            # Tune keeps a little of every trial by design.
            return users + [_as_tunes(c) for c in tunes if self.finished < _FEW_TRIALS]
        rates = [sum(c.bytes_per_second for c in each) for each in (tunes, claims)]
        part = rates[0] / rates[1] if rates[1] else 1.0
        return users + ([self._claim(growth, part)] if part >= 0.25 else [])

    def _claim(self, growth: Growth, part: float) -> Claim:
        finding = Finding(
            "driver",
            "leak",
            "tune-driver",
            "report fewer metrics and keep large objects out of the config and the results"
            if self.trimming
            else 'let leakguard trim the history of finished trials with mode="fix", or report '
            "fewer metrics",
            holder="controller.get_trials()",
            description="what Tune keeps of every finished trial",
            owner="ray",
        )
        claim = claim_of(finding, growth, part)
        if not self.trimming or self._total is None:
            return claim
        each = part * growth.per_iteration
        finding = replace(
            claim.finding, verdict="bounded", bytes_when_full=round(each * self._total)
        )
        return replace(
            claim, finding=finding, bytes_to_go=round(each * max(self._total - self.finished, 0))
        )


def _as_tunes(claim: Claim) -> Claim:
    if claim.finding.owner != "ray":
        return claim
    return replace(claim, finding=replace(claim.finding, kind="tune-driver"))
