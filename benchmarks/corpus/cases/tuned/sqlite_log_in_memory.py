"""Transitions are logged to an in-memory SQLite table, whose pages Python cannot see.

---
leaks: [{kind: native}]
"""

import sqlite3

from benchmarks.corpus.harness import Run


def main(run: Run) -> None:
    database = sqlite3.connect(":memory:")
    database.execute("create table transitions (observation blob)")
    for _ in run.loop(150):
        rows = [(run.rng.bytes(4000),) for _ in range(128)]
        with database:
            database.executemany("insert into transitions values (?)", rows)
