"""Takes the readings of one or more processes, records them, and keeps their findings."""

import time
from collections.abc import Callable
from dataclasses import replace

from leakguard.failsafe import Fuse
from leakguard.guard.watcher import Reading
from leakguard.records import format
from leakguard.records.finding import Finding
from leakguard.records.folder import Folder
from leakguard.records.ledger import Ledger
from leakguard.records.writer import Writer
from leakguard.settings import Settings

LINES_IN_FULL = 10_000
"""Lines written for one process before its samples are thinned."""

Source = tuple[str, int]


class Journal:
    def __init__(
        self,
        settings: Settings,
        folder: Folder | None,
        role: str,
        on_change: Callable[[], object],
        trial: str | None = None,
    ) -> None:
        """`on_change` is called when findings open, close or change their verdict."""
        self.ledger = Ledger()
        self._settings = settings
        self._trial = trial
        self._on_change = on_change
        self._telling_fuse = Fuse("telling you of findings")
        self._writer = folder and Fuse("recording")(Writer, folder, role, trial)
        self._lines: dict[str, tuple[int, float]] = {}
        self._unwritten: set[Source] = set()
        self._started = self._written_at = time.monotonic()

    def record(self, reading: Reading) -> None:
        sample = reading.sample
        self.write(sample.process, format.SampleLine(sample))
        self.set_findings((sample.process, sample.pid), reading.findings)

    def write(self, process: str, line: format.SampleLine | format.ResultLine) -> None:
        count, due = self._lines.get(process, (0, 0.0))
        if self._writer and count >= due:
            self._writer.write(line)
            # The stride grows with the count, so records grow with the logarithm of a run's length.
            due += max(1.0, count / LINES_IN_FULL)
        self._lines[process] = count + 1, due

    def set_findings(self, source: Source, findings: tuple[Finding, ...]) -> None:
        before = self.ledger.of(source)
        if not findings and not before:
            return
        findings = tuple(
            replace(finding, trial=finding.trial or self._trial)
            for finding in findings
            if not self._settings.ignores(finding)
        )
        if self.ledger.update(source, findings):
            self._unwritten.add(source)
        changed = _states(before) != _states(findings)
        # Rates and forecasts move at every step, and are written less often as the run goes on.
        now = time.monotonic()
        if changed or now - self._written_at >= max(1.0, 0.01 * (now - self._started)):
            self._write_findings()
        if changed:
            self._telling_fuse(self._on_change)

    def conclude(self, last: Reading | None) -> None:
        """Takes the final findings of a process whose last sample is already recorded."""
        if last is not None:
            self.set_findings((last.sample.process, last.sample.pid), last.findings)

    def retire(self, source: Source) -> None:
        """The process has ended. One that takes its name starts afresh."""
        if source in self._unwritten:
            self._write_findings()
        self.ledger.retire(source)
        self._lines.pop(source[0], None)

    def close(self) -> None:
        self._write_findings()
        if self._writer:
            self._writer.close()

    def where(self, findings: tuple[Finding, ...]) -> str:
        """For the summary of a run with an alarm: where its records are."""
        if not self._writer or not any(finding.alarming for finding in findings):
            return ""
        return f"Records: {self._writer.folder.path.removesuffix('/leakguard')}"

    def _write_findings(self) -> None:
        self._written_at = time.monotonic()
        while self._unwritten:
            source = self._unwritten.pop()
            if self._writer:
                self._writer.write(format.FindingsLine(*source, self.ledger.of(source)))


def _states(findings: tuple[Finding, ...]) -> set[tuple[str, str, bool]]:
    return {(finding.cause, finding.verdict, finding.alarming) for finding in findings}
