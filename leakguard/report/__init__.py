"""Findings and metrics, as people and their loggers take them."""
