"""The command line, and the rows that it chooses."""

import argparse
import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from aiompi.bench.rows import ROWS, SizeRow
from aiompi.bench.sweep import cells, results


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
    path = new_file(text)
    if path.suffix not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"{text!r}: expected a name that ends in .svg or .png")
    if not find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("needs matplotlib: pip install 'aiompi[bench]'")
    return path


def new_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r}: there is no directory {Path(text).parent}")
    return Path(text)


def saved(text: str) -> list[results.Result]:
    try:
        return results.load(Path(text))
    except (OSError, ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a file of --json: {error}") from None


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
        help="only the rows whose label contains TEXT, in any case; may be repeated. With "
        "--sweep, the label must have each comma-separated part of TEXT as whole words, in the "
        "same case, and * stands for any part of a word",
    )
    parser.add_argument(
        "--transport",
        action="append",
        default=[],
        choices=list(dict.fromkeys(row.setup.transport for row in ROWS)),
        help="only the rows on this transport; may be repeated",
    )
    parser.add_argument(
        "--turns", type=count, metavar="N", help="turns for each runner (default 25; sweep 11)"
    )
    parser.add_argument(
        "--turn-ms",
        type=duration,
        metavar="MS",
        help="the timed part of a turn, in milliseconds (default 20; sweep 6)",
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
        help="draw the 'by size' rows, or the cells of the sweep, as .svg or .png",
    )
    parser.add_argument("--list", action="store_true", help="print the chosen rows and stop")
    parser.add_argument("--quick", action="store_true", help="5 turns of 2 ms")
    sweep = parser.add_argument_group("the sweep")
    add = sweep.add_argument
    add("--sweep", action="store_true", help="time every call of the API, and whole programs")
    add("--blocking", action="store_true", help="run the peers' own programs under --mpi4py")
    add("--all", action="store_true", help="choose from every variation of every call")
    add("--sample", type=count, default=0, metavar="N", help="only N of the chosen cells")
    add("--seed", type=int, default=0, help="draws the sample, and the calls that are varied")
    add("--json", type=new_file, metavar="FILE", help="save the results")
    add(
        "--load",
        type=saved,
        action="extend",
        default=[],
        dest="loaded",
        metavar="FILE",
        help="report these saved results too; may be repeated. With no --peer, nothing is timed",
    )
    add("--rounds", type=count, metavar="N", help="a fixed number of rounds a turn, for profiling")
    add("--source", action="store_true", help="print the loops of the chosen cells and stop")
    return parser


def choose_cells(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[cells.Cell]:
    if options.loaded and not options.peer:
        return []
    try:
        return cells.choose(
            options.rows,
            options.transport,
            everything=options.all,
            sample=options.sample,
            seed=options.seed,
        )
    except LookupError as error:
        parser.error(str(error))


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """The options, with the rows that they choose as ``chosen``."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    names = ["aiompi", "pyzmq", "memcpy", *(name for name, _ in options.peer)]
    if len(set(names)) < len(names):
        parser.error(f"each runner needs a name of its own, but they are {', '.join(names)}")
    turns, turn_ms = (5, 2.0) if options.quick else (11, 6.0) if options.sweep else (25, 20.0)
    options.turns, options.turn_ms = options.turns or turns, options.turn_ms or turn_ms
    if options.sweep:
        options.chosen = choose_cells(parser, options)
        return options
    for name in ("all", "blocking", "sample", "seed", "json", "loaded", "rounds", "source"):
        if getattr(options, name):
            parser.error(f"--{name.replace('loaded', 'load')} needs --sweep")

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
