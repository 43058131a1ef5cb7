"""Series in, verdicts and a forecast out. Nothing here does I/O or reads a clock."""

from leakguard.detect.buffer import BufferFill, Filling
from leakguard.detect.forecast import Forecast, forecast, overflow
from leakguard.detect.process import ProcessJudge
from leakguard.detect.scale import (
    DRIVER_BYTES,
    PRIVATE_BYTES,
    RESULT_BYTES,
    RESULT_KEYS,
    Scale,
)
from leakguard.detect.series import Growth, SeriesJudge

__all__ = [
    "DRIVER_BYTES",
    "PRIVATE_BYTES",
    "RESULT_BYTES",
    "RESULT_KEYS",
    "BufferFill",
    "Filling",
    "Forecast",
    "Growth",
    "ProcessJudge",
    "Scale",
    "SeriesJudge",
    "forecast",
    "overflow",
]
