"""`Guard`: the guard for any loop."""

import sys
from functools import partial
from typing import Any

from leakguard.failsafe import Fuse
from leakguard.guard.desk import Desk, Trial
from leakguard.guard.outlook import RayConfig
from leakguard.guard.pacer import Pacer
from leakguard.guard.watcher import Watcher
from leakguard.probes.gpu import gpu_visible
from leakguard.records.finding import Finding
from leakguard.report.metrics import Metrics, known, leak_metrics
from leakguard.settings import Settings, load_settings

_WITHOUT_RAY = ("driver", None, None)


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

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same settings, and starts afresh."""
        return partial(type(self), **vars(self.settings)), ()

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
        return list(self._run.desk.journal.ledger.all()) if self._run else []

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
        process, ray_config, trial = Fuse("the link to Ray")(_place) or _WITHOUT_RAY
        self._watcher = Watcher(process, settings, ray_config=ray_config)
        self.desk = Desk(settings, "loop", trial)

    def _sample(self) -> None:
        reading = self._watcher.step(self.pacer.steps)
        self.desk.journal.record(reading)
        sample = reading.sample
        self.metrics = {
            "rss_bytes": known(sample.rss_bytes),
            "private_bytes": known(sample.private_bytes),
            "tensors": known(sample.tensors),
            **leak_metrics(self.desk.journal.ledger.open()),
            **({"gpu_bytes": known(sample.gpu_bytes)} if self._gpu else {}),
        }

    def close(self) -> None:
        self.closed = True
        self.desk.journal.conclude(self._watcher.finish())
        self.desk.close(self.pacer.steps)


def _place() -> tuple[str, RayConfig | None, Trial | None]:
    """This process's name and links, if it runs under Ray. It never starts or imports Ray."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return _WITHOUT_RAY
    from leakguard.bridge.system_config import system_config
    from leakguard.bridge.trial import TrialLink, own_actor, trial_storage

    if storage := trial_storage():
        trial = TrialLink(storage)
        return f"trial:{trial.name}", system_config, trial
    if (actor := own_actor()) is not None:
        actor_id = ray.get_runtime_context().get_actor_id()
        return f"actor:{type(actor).__name__}:{actor_id[:8]}", system_config, None
    return "driver", system_config, None
