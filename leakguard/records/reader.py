"""Reads the records under a folder, including those of running and killed runs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import msgspec

from leakguard.records import format
from leakguard.records.finding import Finding
from leakguard.records.folder import Folder
from leakguard.records.ledger import merge

MAX_LINE_BYTES = 1 << 20


@dataclass(frozen=True)
class Problem:
    """Part of a file that could not be read."""

    message: str
    newer_format: bool = False


@dataclass(frozen=True)
class Run:
    findings: tuple[Finding, ...]
    streams: int
    unfinished_streams: int
    processes: int
    longest_watch: int
    """The most readings of any one process; of a trial's, if any trial has a guard inside."""
    started: tuple[float, float]
    """When the first and the last stream began."""
    problems: tuple[Problem, ...]


class _Version(msgspec.Struct):
    """All that every format's header has in common."""

    format: int


def read_lines(folder: Folder) -> Iterator[tuple[format.Header, format.Line] | Problem]:
    """Every readable line, with its file's header. Each stream comes in the order written."""
    for path in sorted(filter(_is_record, folder.files())):
        try:
            with folder.open(path) as file:
                yield from _read_file(path, iter(partial(file.readline, MAX_LINE_BYTES), b""))
        except OSError as error:
            yield Problem(f"{path} cannot be read: {error}")


def _is_record(path: str) -> bool:
    return os.path.basename(path).startswith(format.PREFIX) and path.endswith(format.SUFFIX)


def _read_file(
    path: str, lines: Iterator[bytes]
) -> Iterator[tuple[format.Header, format.Line] | Problem]:
    first = next(lines, b"").decode("utf-8-sig", "replace")
    try:
        version = msgspec.json.decode(first, type=_Version).format
        if version > format.VERSION:
            yield Problem(
                f"{path} has record format {version}, and this leakguard reads up to "
                f"{format.VERSION}. Upgrade leakguard to read it.",
                newer_format=True,
            )
            return
        header = msgspec.json.decode(first, type=format.Header)
    except msgspec.DecodeError:
        yield Problem(f"{path} is cut off or damaged in its first line, and was skipped.")
        return
    yield header, header
    damaged = 0
    for line in filter(bytes.strip, lines):
        try:
            yield header, format.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            damaged += 1
    if damaged:
        yield Problem(f"{path} has {damaged} cut-off or damaged line(s); the rest was read.")


def read_run(folder: Folder) -> Run:
    latest: dict[tuple[str, str, int], tuple[Finding, ...]] = {}
    readings: dict[tuple[str, str, int], int] = {}
    finished: dict[str, bool] = {}
    in_trials: set[str] = set()
    starts: set[float] = set()
    problems = []
    for item in read_lines(folder):
        match item:
            case Problem():
                problems.append(item)
            case header, format.Header():
                finished.setdefault(header.stream, False)
                starts.add(header.started)
                if header.trial:
                    in_trials.add(header.stream)
            case header, format.EndLine():
                finished[header.stream] = True
            case header, format.FindingsLine(process, pid, findings):
                latest[header.stream, process, pid] = findings
            case header, format.SampleLine(sample):
                key = header.stream, sample.process, sample.pid
                readings[key] = readings.get(key, 0) + 1
    watched = in_trials or finished
    return Run(
        findings=merge(finding for findings in latest.values() for finding in findings),
        streams=len(finished),
        unfinished_streams=list(finished.values()).count(False),
        processes=len(readings),
        longest_watch=max((n for key, n in readings.items() if key[0] in watched), default=0),
        started=(min(starts, default=0.0), max(starts, default=0.0)),
        problems=tuple(problems),
    )
