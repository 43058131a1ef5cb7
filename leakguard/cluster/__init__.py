"""The guard for a plain Ray program, and the watch on the cluster that the other guards share."""

from leakguard.cluster.guard import ClusterGuard

__all__ = ["ClusterGuard"]
