"""The guard for Ray Tune."""

from leakguard.tune.callback import TuneLeakGuard
from leakguard.tune.stopper import LeakStopper

__all__ = ["LeakStopper", "TuneLeakGuard"]
