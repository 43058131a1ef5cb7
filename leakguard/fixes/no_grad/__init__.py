"""Stops autograd graphs from piling up in the user's sampling hooks."""

from leakguard.fixes.no_grad.fix import GraphFix
from leakguard.fixes.no_grad.hooks import Hooks, Site

__all__ = ["GraphFix", "Hooks", "Site"]
