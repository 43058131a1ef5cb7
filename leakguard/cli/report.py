"""`leakguard report DIR`."""

import os

from leakguard.cli.reading import Status, accept, opened, refusing, status_of
from leakguard.records.folder import Folder, LocalFolder, folder_at
from leakguard.report.page import NAME, render, survey_run
from leakguard.report.text import printable


def report(location: str, output: str | None) -> Status:
    with opened(location) as folder:
        run, survey = survey_run(folder)
        accept(run, location)
        page = render(folder, run, survey)
    with refusing(f"write to {output or location}", ". Choose another place with -o FILE."):
        print(printable(_write(page, output) if output else folder.put(NAME, page)))
    return Status.BAD_INPUT if status_of(run) is Status.BAD_INPUT else Status.CLEAN


def _write(page: bytes, output: str) -> str:
    place: Folder = folder_at(os.path.expanduser(output))
    if output.endswith("/") or place.exists():
        return place.put(NAME, page)
    if isinstance(place, LocalFolder):
        # Written in place, since the user may have named a link or a pipe.
        os.makedirs(os.path.dirname(place.path) or ".", exist_ok=True)
        with open(place.path, "wb") as file:
            file.write(page)
        return place.path
    path, mark, query = output.partition("?")
    parent, _, name = path.rpartition("/")
    return folder_at(parent + mark + query).put(name, page)
