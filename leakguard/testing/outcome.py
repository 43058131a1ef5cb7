"""What a check saw, and how it fails."""

from dataclasses import dataclass

from leakguard.records.finding import Finding
from leakguard.report.text import describe, printable
from leakguard.report.units import counted, duration, size


@dataclass(frozen=True)
class Evidence:
    """`docs/testing.md` describes each field."""

    subject: str
    findings: tuple[Finding, ...]
    seconds: float
    iterations: int
    steps: int
    grown_bytes: int | None
    detectable_bytes_per_step: float | None
    episodes: int | None = None
    resets: int | None = None

    @property
    def extent(self) -> str:
        counts = [counted(self.steps, "step")]
        if self.resets is not None:
            counts.append(counted(self.resets, "reset"))
        if self.episodes is not None:
            counts.append(counted(self.episodes, "whole episode"))
        if self.iterations != self.steps:
            counts.append(counted(self.iterations, "iteration"))
        return f"{', '.join(counts)} ({duration(self.seconds, None)})"

    def __str__(self) -> str:
        grown = f"grew by {size(self.grown_bytes)} over" if self.grown_bytes else "ran for"
        text = f"{printable(self.subject)} {grown} {self.extent}."
        if self.detectable_bytes_per_step is None or any(f.alarming for f in self.findings):
            return text
        return f"{text} A leak of about {size(self.detectable_bytes_per_step)} a step would show."


class LeakCheckError(AssertionError):
    """A check did not pass."""

    def __init__(self, message: str, evidence: Evidence) -> None:
        # Both in `args`, which is what pickle rebuilds an exception from.
        super().__init__(message, evidence)
        self.evidence = evidence
        self.findings = evidence.findings

    def __str__(self) -> str:
        return str(self.args[0])


class LeakFound(LeakCheckError):
    """A leak, or growth with a ceiling that will not fit."""


class TooShortToTell(LeakCheckError):
    """No leak was found, but too little was seen to rule one out."""


def settle(evidence: Evidence, doubt: str | None) -> Evidence:
    """Raises unless the subject is clean. `doubt` says why silence proves nothing."""
    __tracebackhide__ = True
    if alarming := [finding for finding in evidence.findings if finding.alarming]:
        lines = [f"leakguard: {evidence}"]
        for finding in alarming:
            lines += [describe(finding).removeprefix("leakguard: "), *_rates(finding, evidence)]
        raise LeakFound("\n".join(lines), evidence)
    if doubt:
        raise TooShortToTell(f"leakguard: too short to tell: {doubt}.\n{evidence}", evidence)
    return evidence


def _rates(finding: Finding, evidence: Evidence) -> list[str]:
    """An iteration is the check's own unit, so the rate is also given in the user's."""
    if not finding.bytes_per_iteration or evidence.iterations == evidence.steps:
        return []
    total = finding.bytes_per_iteration * evidence.iterations
    units = {"a step": evidence.steps, "a reset": evidence.resets}
    rates = [f"{size(total / count)} {unit}" for unit, count in units.items() if count]
    return [f"  {'rate':<9} {', or '.join(rates)}"]
