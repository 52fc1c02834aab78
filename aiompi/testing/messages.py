"""What a job and its ranks tell each other, beside MPI and never through it.

A `Launch` starts the ranks, and each says `Hello`. Then come rounds: every rank gets the same
`Order`, says `Joined`, perhaps `Failure`, and at last `Done`. Messages are pickled, on a socket in
a directory that only this user can enter.
"""

from __future__ import annotations

import importlib
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Self

from aiompi.bootstrap.tracebacks import account_of

if TYPE_CHECKING:
    from aiompi.diagnostics.stall_report import RankReport
    from aiompi.testing.link import Link

DUMP_SIGNAL = signal.SIGRTMIN + 8
"""Has a rank write its stack to its stderr, even while C code keeps it from answering."""


class Program(ABC):
    """What each rank of a job runs."""

    def start(self, become_rank: Callable[[], tuple[Link, Program]]) -> None:
        """Load what the ranks share. Then fork them, and serve the program that they are given."""
        importlib.import_module("aiompi.runtime")
        link, program = become_rank()
        program.serve(link)

    @abstractmethod
    def serve(self, link: Link) -> None:
        """Carry out the link's orders until there are no more."""


@dataclass(frozen=True)
class Launch:
    """Job to `worker`: start ``size`` ranks, which will call ``address``."""

    program: Program
    size: int
    address: str
    env: dict[str, str]
    path: list[str]
    argv: list[str]


@dataclass(frozen=True)
class Order:
    """Job to rank: one round's work, in the program's own terms."""

    work: Any


class Command(Enum):
    """Job to rank. The rank acts on these even while it is busy with an order."""

    DESCRIBE = auto()
    """Answer with `Waits`."""
    INTERRUPT = auto()
    """Cancel the work in hand."""
    STOP = auto()
    """There are no more orders."""


@dataclass(frozen=True)
class Hello:
    """Rank to job: who is on this connection."""

    rank: int
    pid: int


@dataclass(frozen=True)
class Processes:
    """Job to rank, once all have said hello: each rank's pid."""

    pids: dict[int, int]


@dataclass(frozen=True)
class Joined:
    """Rank to job: starting up is over, so the round's time limit may run."""


@dataclass(frozen=True)
class Failure:
    """Rank to job: the round has failed here. Sent before any peer can notice, if possible."""

    rank: int
    summary: str
    detail: Any
    secondary: bool
    """Whether the error only says that another rank has gone."""
    when: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, rank: int, error: BaseException, detail: object) -> Self:
        """The failure that ``error`` is."""
        first_line = str(error).partition("\n")[0]
        summary = f"{type(error).__name__}: {first_line}".removesuffix(": ")
        return cls(rank, summary, detail, account_of(error).knock_on)


@dataclass(frozen=True)
class Done:
    """Rank to job: the round is over here, well or not."""

    result: Any


@dataclass(frozen=True)
class Waits:
    """Rank to job: what it is waiting for."""

    state: RankReport
