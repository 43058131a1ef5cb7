"""Move the cases in `cases/new/` to the tuned or the held-out split, by a rule and not by choice.

A stratum is a label, with or without Ray. New cases join their stratum in the order of their
names' SHA-256, and its 2nd, 5th, 8th... members are held out. No earlier case ever moves.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable

from benchmarks.corpus.case import CASES, SPLITS, Case, read_cases


def stratum(case: Case) -> tuple[str, bool]:
    truth = case.truth
    return truth.leaks[0].kind if truth.leaks else "bounded" if truth.bounded else "flat", truth.ray


def assign(placed: Iterable[Case], new: Iterable[Case]) -> dict[Case, str]:
    members = Counter(map(stratum, placed))
    splits = {}
    for case in sorted(new, key=lambda case: hashlib.sha256(case.name.encode()).digest()):
        members[stratum(case)] += 1
        splits[case] = "held_out" if members[stratum(case)] % 3 == 2 else "tuned"
    return splits


def main() -> None:
    placed, new = read_cases(*SPLITS), read_cases("new")
    if taken := {case.name for case in placed} & {case.name for case in new}:
        raise SystemExit(f"These names are taken: {', '.join(sorted(taken))}")
    splits = assign(placed, new)
    for case, split in splits.items():
        case.path.rename(CASES / split / case.path.name)
    print(dict(Counter(splits.values())))


if __name__ == "__main__":
    main()
