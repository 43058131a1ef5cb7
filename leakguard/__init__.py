"""Find, name and fix memory leaks in long Ray Tune and RLlib runs.

The callbacks are `leakguard.tune.TuneLeakGuard` and `leakguard.rllib.RLlibLeakGuard`.
"""

from leakguard.loop import Guard
from leakguard.records.finding import Finding, Fix
from leakguard.report.loggers import log_findings
from leakguard.report.metrics import log_metrics
from leakguard.settings import Settings, SettingsError

__all__ = ["Finding", "Fix", "Guard", "Settings", "SettingsError", "log_findings", "log_metrics"]
