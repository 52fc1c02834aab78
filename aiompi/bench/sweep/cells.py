"""The cells of the sweep: each public call, crossed with sizes, variations and set-ups."""

import random
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from aiompi.bench.rows import KIB, MIB, OFI, SHM, TCP, size_name
from aiompi.bench.runners import Setup
from aiompi.bench.sweep.loops import public_calls, write_loop
from aiompi.bench.workloads.generated import OBJECTS
from aiompi.bench.workloads.programs import PROGRAMS

SIZES = (8, KIB, 32 * KIB, MIB, 32 * MIB)
VARIED_SIZES = (8, KIB)


@dataclass(frozen=True)
class Place:
    """A set-up, and how many of each family's calls the sweep measures there."""

    name: str
    group: str
    """The places of a group share their means and targets."""
    setup: Setup
    calls: tuple[int | None, ...]
    """How many plain calls at each of `SIZES`. `None` means all."""
    varied: int
    """How many calls in each variation, at each of `VARIED_SIZES`."""


PLACES = [
    Place("shm", "shm", SHM, (None, None, None, None, 3), 2),
    Place("4ranks", "oversubscribed", Setup("shm", ranks=4, cores=2), (4, 3, 2, 1, 0), 0),
    Place("8ranks", "oversubscribed", Setup("shm", ranks=8, cores=2), (4, 3, 2, 1, 0), 0),
    Place("tcp", "tcp", TCP, (None, 4, 4, 4, 1), 1),
    Place("ofi", "ofi", OFI, (4, 3, 3, 3, 1), 0),
]


@dataclass(frozen=True)
class Cell:
    """One measurement. A size of 0 means that the call has none."""

    place: Place
    family: str
    call: str
    size: int = 0
    variation: str = ""

    @cached_property
    def label(self) -> str:
        call = re.sub(r"^\w*[Cc]omm\.", "", self.call)
        size = size_name(self.size) if self.size else ""
        parts = [self.place.name, f"{self.family}:", call, size, self.variation or "plain"]
        return " ".join(filter(None, parts))

    @property
    def possible(self) -> bool:
        setup = self.place.setup
        # No peer yields its core in Win.Test.
        if self.variation == "intercomm" or self.call == "Win.Test":
            return setup.ranks == 2
        return setup.transport == "shm" or not (
            self.variation in ("Create", "Allocate_shared") or self.call == "Win.Allocate_shared"
        )

    def workload(self) -> tuple[str, dict[str, Any]]:
        """The name of the workload that the ranks load, and its arguments."""
        if self.family == "programs":
            return f".programs:{self.call}", {}
        loop = write_loop(self.call, self.size, self.variation)
        assert loop
        if self.place.setup.transport != "shm" and loop.layout.window == "Allocate":
            loop.layout.window = "Create"  # Open MPI would put an allocated one in shared memory.
        return ".generated:Generated", loop.arguments()


def every_cell(places: Sequence[Place] = PLACES) -> Iterator[Cell]:
    """The whole product, place by place and family by family."""
    loops = [loop for call in public_calls() if (loop := write_loop(call))]
    loops.sort(key=lambda loop: loop.family)
    for place in places:
        sizes = [size for size, calls in zip(SIZES, place.calls, strict=True) if calls != 0]
        for loop in loops:
            for variation in ["", *loop.offered]:
                for size in (VARIED_SIZES if variation else sizes) if loop.sized else [0]:
                    if (cell := Cell(place, loop.family, loop.call, size, variation)).possible:
                        yield cell
        for program in PROGRAMS:
            yield Cell(place, "programs", program.__name__)


def thinned(cells: Sequence[Cell], seed: int) -> list[Cell]:
    """The sweep: as many of `cells` as each place measures.

    The calls are drawn by a hash of their labels, so a new call displaces few others.
    """
    alike = defaultdict(list)
    for cell in cells:
        alike[cell.place.name, cell.family, cell.size, cell.variation].append(cell)
    kept = set()
    for group in alike.values():
        first = group[0]
        most = first.place.calls[SIZES.index(first.size or 8)]
        if first.variation:
            most = max(first.place.varied, first.variation in OBJECTS)
        if first.family == "programs":
            most = None
        group.sort(key=lambda cell: zlib.crc32(f"{cell.label} {seed}".encode()) * 40503 % 65521)
        kept |= {cell.label for cell in group[:most]}
    return [cell for cell in cells if cell.label in kept]


def matches(label: str, text: str) -> bool:
    """True if each comma-separated part of `text` is in `label`, as whole words.

    ``*`` stands for any part of a word.
    """
    terms = [re.escape(term.strip()).replace(r"\*", r"\w*") for term in text.split(",")]
    return all(re.search(rf"(?<![\w-]){term}(?![\w-])", label) for term in terms)


def choose(
    texts: Sequence[str], transports: Sequence[str], *, everything: bool, sample: int, seed: int
) -> list[Cell]:
    """The cells that the options ask for. Raises `LookupError` if a text matches none."""
    places = [each for each in PLACES if not transports or each.setup.transport in transports]
    cells = list(every_cell(places))
    if not everything:
        cells = thinned(cells, seed)
    found = {text: {each.label for each in cells if matches(each.label, text)} for text in texts}
    for text, labels in found.items():
        if not labels:
            raise LookupError(f"no cell matches {text!r}; --list shows the labels, --all adds more")
    if texts:
        cells = [cell for cell in cells if any(cell.label in each for each in found.values())]
    if 0 < sample < len(cells):
        drawn = sorted(random.Random(seed).sample(range(len(cells)), sample))
        cells = [cells[index] for index in drawn]
    return cells
