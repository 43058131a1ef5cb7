"""A run's records as one HTML file that needs no network and no scripts."""

from leakguard.records.folder import Folder
from leakguard.report.page.document import render
from leakguard.report.page.survey import survey_run

NAME = "leakguard-report.html"

__all__ = ["NAME", "render", "survey_run", "write_report"]


def write_report(folder: Folder) -> str:
    """Reports on all the records under a folder, into that folder. Returns the file's location.

    Any thread may call it. It raises what the storage raises.
    """
    return folder.put(NAME, render(folder, *survey_run(folder)))
