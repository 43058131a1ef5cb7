"""The one record that every sink renders."""

from typing import Literal

Kind = Literal[
    "python-object",
    "autograd-graph",
    "tensorflow",
    "native",
    "allocator",
    "garbage",
    "result",
    "tune-driver",
    "object-store",
    "process",
    "descriptor",
    "gpu",
    "unknown",
]
