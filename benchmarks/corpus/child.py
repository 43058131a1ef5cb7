"""The fresh process in which one case runs."""

import argparse
import importlib
import random
from pathlib import Path

import numpy as np

from benchmarks.corpus.case import read_case
from benchmarks.corpus.harness import Run
from benchmarks.corpus.raw import RawMemory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--raw", action="store_true")
    arguments = parser.parse_args()
    case = read_case(arguments.case)
    random.seed(arguments.seed)
    np.random.seed(arguments.seed)
    raw = RawMemory(with_workers=case.truth.ray) if arguments.raw else None
    importlib.import_module(case.module).main(Run(arguments.seed, arguments.folder, raw))
    if raw is not None:
        (arguments.folder / "raw.txt").write_text(raw.summary())


if __name__ == "__main__":
    main()
