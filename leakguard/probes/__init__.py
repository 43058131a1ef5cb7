"""Cheap readings of one process or node."""
