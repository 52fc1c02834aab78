"""The command line, and the rows that it chooses."""

import argparse
import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from aiompi.bench.rows import ROWS, SizeRow


def peer(text: str) -> tuple[str, Path]:
    name, equals, directory = text.partition("=")
    if not (name and equals and directory):
        raise argparse.ArgumentTypeError(
            f"{text!r}: expected NAME=DIRECTORY, such as mpich=.venv/peers/mpich"
        )
    for program in ("python", "mpiexec"):
        if not Path(directory, "bin", program).is_file():
            raise argparse.ArgumentTypeError(
                f"{directory} has no bin/{program}: expected a virtual environment with numpy, "
                "mpi4py and an MPI, such as `make bench` makes"
            )
    return name, Path(directory)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a whole number, 1 or more")
    return int(text)


def duration(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a number above 0")
    return float(text)


def picture(text: str) -> Path:
    path = Path(text)
    if path.suffix not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"{text!r}: expected a name that ends in .svg or .png")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r}: there is no directory {path.parent}")
    if not find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("needs matplotlib: pip install 'aiompi[bench]'")
    return path


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m aiompi.bench",
        description="Time aiompi beside blocking mpi4py. A missed target is marked in the table; "
        "the exit status is 1 only if a row could not be measured or its data was wrong.",
    )
    parser.add_argument(
        "--peer",
        type=peer,
        action="append",
        default=[],
        metavar="NAME=DIRECTORY",
        help="a virtual environment with mpi4py on MPICH or Open MPI; may be repeated",
    )
    parser.add_argument(
        "-k",
        "--rows",
        action="append",
        default=[],
        metavar="TEXT",
        help="only the rows whose label contains TEXT, in any case; may be repeated",
    )
    parser.add_argument(
        "--transport",
        action="append",
        default=[],
        choices=list(dict.fromkeys(row.setup.transport for row in ROWS)),
        help="only the rows on this transport; may be repeated",
    )
    parser.add_argument(
        "--turns", type=count, default=25, metavar="N", help="turns for each runner (default 25)"
    )
    parser.add_argument(
        "--turn-ms",
        type=duration,
        default=20.0,
        metavar="MS",
        help="the timed part of a turn, in milliseconds (default 20)",
    )
    parser.add_argument(
        "--timeout",
        type=duration,
        default=60.0,
        metavar="S",
        help="seconds of silence after which a job counts as hung (default 60)",
    )
    parser.add_argument(
        "--plot",
        type=picture,
        metavar="FILE",
        help="draw the 'by size' rows' latency and bandwidth, as .svg or .png",
    )
    parser.add_argument("--list", action="store_true", help="print the chosen rows and stop")
    return parser


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """The options, with the rows that they choose as ``chosen``."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    names = ["aiompi", "pyzmq", "memcpy", *(name for name, _ in options.peer)]
    if len(set(names)) < len(names):
        parser.error(f"each runner needs a name of its own, but they are {', '.join(names)}")

    rows = [
        row for row in ROWS if not options.transport or row.setup.transport in options.transport
    ]
    matches = {
        text: [row for row in rows if text.lower() in row.label.lower()] for text in options.rows
    }
    for text, found in matches.items():
        if not found:
            parser.error(f"no row's label contains {text!r}; --list shows the labels")
    options.chosen = [
        row for row in rows if not matches or any(row in found for found in matches.values())
    ]
    if options.plot and sum(isinstance(row, SizeRow) for row in options.chosen) < 2:
        parser.error("--plot draws the 'by size' rows, and fewer than two of them are chosen")
    return options
