"""`Guard`: the guard for any loop."""

import sys
from functools import partial
from typing import Any

from leakguard.failsafe import Fuse
from leakguard.guard.journal import Journal
from leakguard.guard.pacer import Pacer
from leakguard.guard.watcher import Watcher
from leakguard.probes.gpu import gpu_visible
from leakguard.records.finding import Finding
from leakguard.records.folder import folder_at
from leakguard.records.sample import READINGS_TO_TELL
from leakguard.report.announcer import Announcer
from leakguard.report.metrics import Metrics, known, leak_metrics
from leakguard.report.text import say, summary
from leakguard.report.units import counted
from leakguard.settings import Settings, load_settings


class Guard:
    """Watches this process while a loop runs.

    ```
    with Guard() as guard:
        for batch in batches:
            train(batch)
            guard.step()
    ```
    """

    def __init__(self, **settings: Any) -> None:
        self.settings = load_settings(**settings)
        self._fuse = Fuse("the guard")
        self._run: _Run | None = None

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def step(self) -> Metrics:
        """Call once an iteration. Returns the latest numbers, ready to log."""
        if self.settings.mode == "off":
            return {}
        run = self._run
        if run is None or run.closed:
            run = self._run = self._fuse(_Run, self.settings)
            if run is None:
                return {}
        run.pacer.step()
        return run.metrics.copy()

    @property
    def findings(self) -> list[Finding]:
        """Each with its latest verdict, worst first."""
        return list(self._run.journal.ledger.all()) if self._run else []

    def close(self) -> None:
        """Finishes the records and prints the summary. Leaving the `with` block calls this."""
        if self._run and not self._run.closed:
            Fuse("the summary")(self._run.close)


class _Run:
    def __init__(self, settings: Settings) -> None:
        self.closed = False
        self.metrics: Metrics = {}
        self.pacer = Pacer(partial(Fuse("the guard"), self._sample))
        self._gpu = gpu_visible()
        ray = sys.modules.get("ray")
        under_ray = ray is not None and ray.is_initialized()
        self._watcher = Watcher("driver", settings, ray_config=dict if under_ray else None)
        announcer = Announcer(settings.on_finding)
        folder = folder_at(settings.output_dir) if settings.output_dir else None
        self.journal: Journal = Journal(
            settings, folder, "loop", lambda: announcer.update(self.journal.ledger.all())
        )

    def _sample(self) -> None:
        reading = self._watcher.step(self.pacer.steps)
        self.journal.record(reading)
        sample = reading.sample
        self.metrics = {
            "rss_bytes": known(sample.rss_bytes),
            "private_bytes": known(sample.private_bytes),
            "tensors": known(sample.tensors),
            **leak_metrics(self.journal.ledger.open()),
            **({"gpu_bytes": known(sample.gpu_bytes)} if self._gpu else {}),
        }

    def close(self) -> None:
        self.closed = True
        self.journal.conclude(self._watcher.finish())
        self.journal.close()
        steps = self.pacer.steps
        watched, enough = counted(steps, "iteration"), steps >= READINGS_TO_TELL
        findings = self.journal.ledger.all()
        say(summary(findings, watched, enough, self.journal.where(findings)))
