"""The `leakguard` command."""

import argparse
from collections.abc import Sequence

from leakguard.cli.check import check
from leakguard.cli.demo import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="leakguard", description="Find, name and fix memory leaks in Ray Tune and RLlib runs."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "demo", help="a short, real run that leaks, is caught and is fixed"
    )
    command.add_argument(
        "--output-dir", default="leakguard-demo", help="where its logs go (default: %(default)s)"
    )
    command = commands.add_parser(
        "check",
        help="the findings of a finished, running or killed run",
        epilog="Exit status: 0 clean, 1 an unfixed leak or growth that will not fit, "
        "2 bad input, 3 too short to tell.",
    )
    command.add_argument("dir", metavar="DIR", help="an output_dir, or any folder above one")
    command.add_argument("--json", action="store_true", help='print {"findings": [...]}')
    options = parser.parse_args(arguments)
    if options.command == "demo":
        return demo(options.output_dir)
    return check(options.dir, options.json)
