"""Where a guard's findings go: to its records, and to the console or to Tune's driver."""

from dataclasses import replace
from typing import Protocol

from leakguard.guard.journal import Journal
from leakguard.records.finding import Finding
from leakguard.records.folder import Folder, folder_at
from leakguard.records.sample import READINGS_TO_TELL
from leakguard.report.announcer import Announcer
from leakguard.report.text import say, summary
from leakguard.report.units import counted
from leakguard.settings import Settings


class Trial(Protocol):
    """The Tune trial that a guard runs in."""

    name: str
    folder: Folder
    ignore: tuple[str, ...]

    def send(self, findings: tuple[Finding, ...], iterations: int) -> None: ...

    def may_print(self, topic: str) -> bool: ...


class Desk:
    def __init__(
        self, settings: Settings, role: str, trial: Trial | None, folder: Folder | None = None
    ) -> None:
        """`folder` is for the records of a run with no trial and no `output_dir`."""
        self._trial = trial
        if trial:
            settings, folder = (
                replace(settings, ignore=settings.ignore + trial.ignore),
                trial.folder,
            )
            trial.send((), 0)
        if settings.output_dir:
            folder = folder_at(settings.output_dir)
        self._announcer = Announcer(settings.on_finding, trial.may_print if trial else bool)
        self.journal = Journal(settings, folder, role, self._tell, trial.name if trial else None)

    def _tell(self) -> None:
        findings = self.journal.ledger.all()
        if self._trial:
            self._trial.send(findings, 0)
        self._announcer.update(findings)

    def close(self, iterations: int) -> None:
        self.journal.close()
        findings = self.journal.ledger.all()
        if self._trial:
            self._trial.send(findings, iterations)
        elif iterations:
            watched, enough = counted(iterations, "iteration"), iterations >= READINGS_TO_TELL
            say(summary(findings, watched, enough, self.journal.where(findings)))
