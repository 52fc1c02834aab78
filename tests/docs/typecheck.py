"""Checks every Python sample of the manual with ``mypy --strict``. ``make lint`` runs it.

A whole program is checked as it stands. A fragment becomes the body of a coroutine function, whose
parameters are the names that its page takes for granted.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import indent

from .pages import ROOT, SAMPLES

IMPORTS = (
    "import asyncio, contextlib, io, sys, pytest, aiompi, aiompi as MPI, numpy as np; "
    "from collections.abc import Awaitable, Callable, Generator; from typing import Any; "
    "from numpy.typing import NDArray; from aiompi.darray import DistArray; "
    "from aiompi.testing import simulate; from aiompi.bench.rows import MIB, SHM, SpeedRow; "
    "from aiompi.bench.workloads.point_to_point import PingPong; Array = NDArray[np.float64]"
)
GIVEN = {
    "collectives.md": "mine: Array, total: Array, steps: int",
    "communicators.md": "cache: io.StringIO",
    "darray.md": "a: DistArray, index: NDArray[np.intp], values: Array",
    "data.md": "grid: Array, left: int, right: int",
    "datatypes.md": "rows: int, columns: int, matrix: Array, values: Array, ids: NDArray[np.intc], "
    "weights: Array",
    "debugging.md": "a: Array, b: Array",
    "dynamic-processes.md": "task: int, solve: Callable[[int], int]",
    "faults.md": "step: Callable[[MPI.Intracomm], Awaitable[int]], save_state: Callable[[], None]",
    "point-to-point.md": "JOB: int, REPLY: int, work: Callable[[int], int]",
    "pool.md": "pool: MPI.Pool",
    "requests.md": "ghost: Array, edge: Array, left: int, right: int, steps: int, mine: Array, "
    "total: Array, server: int, call_id: int, rows: Array, "
    "compute: Callable[[Array], Awaitable[None]]",
    "services.md": "address: str, pool: MPI.Pool, predict: Callable[[int], int], "
    "generate: Callable[[str], list[str]]",
    "starting.md": "part: Array, total: Array",
    "testing.md": "load_table: Callable[[], list[int]]",
}


def as_module(sample):
    """Its source, on the lines that it has on its page."""
    has_top_level_await = re.search(r"^(?!async def)\S.*\bawait\b", sample.source, re.M)
    if re.search(r"^(import|from) ", sample.source, re.M) and not has_top_level_await:
        return "\n" * (sample.line - 1) + sample.source
    head = f"async def sample(comm: MPI.Intracomm, {GIVEN.get(sample.page, '')}) -> None:"
    return f"{IMPORTS}\n{head}" + "\n" * (sample.line - 2) + indent(sample.source, "    ")


def main():
    with tempfile.TemporaryDirectory() as directory:
        pages = {}
        for sample in SAMPLES:
            named = re.match(r"# (\w+)\.py\n", sample.source)  # so that another can import it
            path = Path(directory, (named[1] if named else re.sub(r"\W", "_", str(sample))) + ".py")
            path.write_text(as_module(sample), "utf-8")
            pages[path.name] = sample.page
        command = [sys.executable, "-m", "mypy", "--strict", directory]
        checked = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    for line in checked.stdout.splitlines():
        path, colon, rest = line.partition(":")
        print(pages.get(Path(path).name, path) + colon + rest)
    return checked.returncode


if __name__ == "__main__":
    sys.exit(main())
