"""The guard for RLlib."""

from leakguard.rllib.callback import RLlibLeakGuard

__all__ = ["RLlibLeakGuard"]
