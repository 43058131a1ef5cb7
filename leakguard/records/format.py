"""The lines of a record file. `docs/records.md` describes the format."""

import msgspec

from leakguard.records.finding import Finding
from leakguard.records.sample import ResultSample, Sample

VERSION = 1
PREFIX = "leakguard-"
SUFFIX = ".jsonl"


class _Line(msgspec.Struct, frozen=True, tag_field="type"):
    pass


class Header(_Line, frozen=True, tag="header"):
    """The first line of every file."""

    format: int
    stream: str
    started: float
    trial: str | None = None


class SampleLine(_Line, frozen=True, tag="sample"):
    sample: Sample


class ResultLine(_Line, frozen=True, tag="result"):
    result: ResultSample


class FindingsLine(_Line, frozen=True, tag="findings"):
    """All that one process has open. It replaces that process's earlier lines in the stream."""

    process: str
    pid: int
    findings: tuple[Finding, ...]


class EndLine(_Line, frozen=True, tag="end"):
    """The guard was closed. A stream without it is running or was killed."""


Line = Header | SampleLine | ResultLine | FindingsLine | EndLine

_ENCODER = msgspec.json.Encoder()
decode = msgspec.json.Decoder(Line).decode


def encode(line: Line) -> bytes:
    return _ENCODER.encode(line) + b"\n"
