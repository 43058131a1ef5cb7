"""Runs a case's Tune experiment with the guard attached."""

from typing import Any

from ray import tune

from benchmarks.corpus.harness import Run
from leakguard.bridge.embedded import embedded_ray


class _Ticks(tune.Callback):
    def __init__(self, run: Run) -> None:
        self._run = run

    def on_trial_result(self, *args: Any, **info: Any) -> None:
        self._run.tick()


def experiment(
    run: Run, trainable: Any, *, mode: str = "fix", config: dict | None = None, **arguments: Any
) -> None:
    """`arguments` go to `tune.run`. The trainable finds the seed in its config."""
    if run.guarded:
        from leakguard.tune import TuneLeakGuard

        callback = TuneLeakGuard(**run.settings(mode=mode))
    else:
        callback = _Ticks(run)
    with embedded_ray(num_cpus=1):
        tune.run(
            trainable,
            config={"seed": run.seed, **(config or {})},
            callbacks=[callback],
            storage_path=str(run.folder / "tune"),
            verbose=0,
            **arguments,
        )
