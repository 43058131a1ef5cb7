"""Score leakguard on the corpus, beside two baselines. The labels are model-labelled.

To add a case, write it in `cases/new/` (see `case.py`), run `python -m benchmarks.corpus.split`,
and check its label with --raw.
"""

import argparse
import fnmatch
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.corpus import baselines
from benchmarks.corpus.case import SPLITS, Case, read_cases
from benchmarks.corpus.runner import outcome_of, raw_memory_of
from benchmarks.corpus.table import Result, render


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("use 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=_positive, default=3, metavar="N")
    add("--only", default="", metavar="PATTERN", help="parts of names or globs, comma-separated")
    add("--split", choices=("tuned", "held-out", "all"), default="all")
    add("--jobs", type=_positive, default=1, metavar="N", help="cases to run at once")
    add(
        "--out",
        type=Path,
        default=time.strftime("leakguard-runs/corpus-%F-%H%M%S"),
        metavar="DIR",
        help="runs already kept here are scored again, and not run again",
    )
    add("--blind", action="store_true", help="list no misses of the held-out split")
    add("--raw", action="store_true", help="run with no guard, and print each case's memory")
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    splits = SPLITS if arguments.split == "all" else (arguments.split.replace("-", "_"),)
    patterns = [f"*{pattern}*" for pattern in arguments.only.split(",")]
    cases = [c for c in read_cases(*splits) if any(fnmatch.fnmatch(c.name, p) for p in patterns)]
    if not cases:
        parser.error(f"no case matches {arguments.only!r}")
    runs = [(case, seed) for seed in range(arguments.seeds) for case in cases]

    def result_of(run: tuple[Case, int]) -> Result:
        result = Result(*run, outcome_of(*run, out))
        print(f"{runs.index(run) + 1}/{len(runs)} runs", file=sys.stderr)
        return result

    with ThreadPoolExecutor(arguments.jobs) as pool:
        if arguments.raw:
            for text in pool.map(lambda run: raw_memory_of(*run, out), runs):
                print(text, flush=True)
            return 0
        results = list(pool.map(result_of, runs))

    for split in splits:
        if part := [result for result in results if result.case.split == split]:
            title = split.replace("_", "-").capitalize()
            print(render(title, part, split == "tuned" or not arguments.blind), end="\n\n")
    print(f"The cases are model-labelled. {baselines.DESCRIPTION} The runs are kept in {out}.")
    return int(any(result.outcome.error for result in results))


if __name__ == "__main__":
    sys.exit(main())
