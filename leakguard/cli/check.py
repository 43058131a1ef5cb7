"""`leakguard check DIR`."""

import json
import os
import time
from dataclasses import asdict
from enum import IntEnum

from leakguard.records.folder import folder_at
from leakguard.records.reader import Run, read_run
from leakguard.records.sample import READINGS_TO_TELL
from leakguard.report.text import describe, printable, say
from leakguard.report.units import counted

_PROBLEMS_SHOWN = 10


class Status(IntEnum):
    CLEAN = 0
    ALARM = 1
    BAD_INPUT = 2
    TOO_SHORT = 3


def check(location: str, as_json: bool) -> Status:
    try:
        folder = folder_at(os.path.expanduser(location))
        if not folder.exists():
            return _refuse(f"{location} is not a folder. Give a run's output_dir, or one above it.")
        run = read_run(folder)
    except (OSError, ValueError, ImportError) as error:
        return _refuse(f"cannot read {location}: {error}")
    for problem in run.problems[:_PROBLEMS_SHOWN]:
        say(f"leakguard: {printable(problem.message)}")
    if len(run.problems) > _PROBLEMS_SHOWN:
        say(f"leakguard: and {len(run.problems) - _PROBLEMS_SHOWN} more files like those.")
    if not run.streams:
        return _refuse(f"no readable records under {location}. Did that run have the guard on?")
    status = _status(run)
    if as_json:
        print(json.dumps({"findings": list(map(asdict, run.findings))}, indent=2))
    else:
        for finding in run.findings:
            print(describe(finding))
        print(_conclusion(run, status))
    return status


def _refuse(message: str) -> Status:
    say(f"leakguard: {printable(message)}")
    return Status.BAD_INPUT


def _status(run: Run) -> Status:
    if any(finding.alarming for finding in run.findings):
        return Status.ALARM
    if any(problem.newer_format for problem in run.problems):
        return Status.BAD_INPUT
    return Status.CLEAN if run.longest_watch >= READINGS_TO_TELL else Status.TOO_SHORT


def _conclusion(run: Run, status: Status) -> str:
    verdict = {
        Status.ALARM: f"{counted(sum(f.alarming for f in run.findings), 'finding')} to act on",
        Status.BAD_INPUT: "no open leak in the records that could be read",
        Status.CLEAN: "no open leak",
        Status.TOO_SHORT: f"too short to tell, which takes {READINGS_TO_TELL} iterations",
    }[status]
    watched = counted(run.processes, "process", "processes")
    state = " It is still running, or was killed." if run.unfinished_streams else ""
    readings = counted(run.longest_watch, "reading")
    times = (time.strftime("%Y-%m-%d %H:%M", time.localtime(start)) for start in run.started)
    started = " to ".join(dict.fromkeys(times))
    return f"leakguard: {verdict}. Read {watched} with up to {readings}, started {started}.{state}"
