"""The control channel between a test job's parent process and its ranks. It does not use MPI.

A `LaunchRequest` starts the ranks, and each sends `RankHello`. Then the work is done in rounds:
every rank gets the same `RoundRequest`, and sends `RankJoined`, possibly `RankFailure`, and finally
`RankDone`. Messages are pickled, on a socket in a directory that only this user can enter.
"""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from multiprocessing.connection import Client
from types import FrameType
from typing import Any, ClassVar, Protocol, Self

from aiompi._util.call_site import coroutine_frames, stack_frames
from aiompi.bootstrap.exit import describe_exception
from aiompi.diagnostics.stall_report import RankReport

DUMP_SIGNAL = signal.SIGRTMIN + 8
"""Makes a rank write its stack to stderr, even while C code holds the GIL."""
BLOCKED_LOOP_TIMEOUT = 1.0
"""Seconds after which a loop that runs no callback counts as blocked."""
FRAMEWORK_PACKAGES = frozenset(
    {"_pytest", "aiompi", "asyncio", "contextlib", "pluggy", "pytest", "runpy", "uvloop"}
)


@dataclass(frozen=True)
class LaunchRequest:
    """Parent to `worker`: start ``size`` ranks, which connect to ``address``."""

    program: RankProgram
    size: int
    address: str
    env: dict[str, str]
    path: list[str]
    argv: list[str]


@dataclass(frozen=True)
class RoundRequest:
    """Parent to rank: the work of one round. The `RankProgram` defines its type."""

    work: Any


class ParentCommand(Enum):
    """Parent to rank. The rank handles these even in the middle of a round."""

    DESCRIBE = auto()
    """Answer with `RankWaits`."""
    INTERRUPT = auto()
    """Cancel the current work."""
    STOP = auto()
    """There are no more requests."""


@dataclass(frozen=True)
class RankHello:
    """Rank to parent: identifies the rank on this connection."""

    rank: int
    pid: int


@dataclass(frozen=True)
class RankPids:
    """Parent to rank, after every `RankHello`: the pid of each rank."""

    pids: dict[int, int]


@dataclass(frozen=True)
class RankJoined:
    """Rank to parent: start-up is complete, so the round's timeout can begin."""


@dataclass(frozen=True)
class RankFailure:
    """Rank to parent: the round failed. If possible, it is sent before any peer can notice."""

    rank: int
    summary: str
    detail: Any
    secondary: bool
    """True if the error only reports that another rank has died or left."""
    when: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, rank: int, error: BaseException, detail: object) -> Self:
        """Describe ``error``, which was raised on ``rank``."""
        first_line = str(error).partition("\n")[0]
        summary = f"{type(error).__name__}: {first_line}".removesuffix(": ")
        return cls(rank, summary, detail, describe_exception(error).secondary)


@dataclass(frozen=True)
class RankDone:
    """Rank to parent: the round has ended on this rank, with or without a failure."""

    result: Any


@dataclass(frozen=True)
class RankWaits:
    """Rank to parent: what the rank is waiting for."""

    state: RankReport


class ParentChannel:
    """A rank's end of the control channel.

    A thread reads it, so the rank answers even while its event loop is blocked. If the parent
    process dies, the rank exits at once, because nobody is left to stop it.
    """

    current: ClassVar[ParentChannel | None] = None

    def __init__(self, address: str, rank: int) -> None:
        self.rank = rank
        self.interrupted = False
        self.task: asyncio.Task[Any] | None = None
        """The task that does the current work. Commands describe or cancel this task."""
        self._connection = Client(address)
        self._sending = threading.Lock()
        self._requests: queue.SimpleQueue[RoundRequest | None] = queue.SimpleQueue()
        self._pids: dict[int, int] = {}
        self._has_pids = threading.Event()
        ParentChannel.current = self
        # A forked child that kept the connection open would hide this rank's death.
        os.register_at_fork(after_in_child=self._connection.close)
        faulthandler.register(DUMP_SIGNAL, 2)
        self.send(RankHello(rank, os.getpid()))
        threading.Thread(target=self._listen, name="aiompi-testing", daemon=True).start()

    def send(self, message: object) -> None:
        """Send a message to the parent. Thread-safe."""
        with self._sending:
            self._connection.send(message)

    def requests(self) -> Iterator[Any]:
        """Yield the work of each `RoundRequest`, until the parent sends ``STOP``."""
        while (request := self._requests.get()) is not None:
            yield request.work

    def pid_of(self, rank: int) -> int:
        """The pid of ``rank``. After the world has been joined, this waits only briefly."""
        self._has_pids.wait()
        return self._pids[rank]

    def _listen(self) -> None:
        try:
            while True:
                match self._connection.recv():
                    case RoundRequest() as request:
                        self._requests.put(request)
                    case RankPids(pids):
                        self._pids = pids
                        self._has_pids.set()
                    case ParentCommand.STOP:
                        self._requests.put(None)
                    case ParentCommand.INTERRUPT:
                        self._interrupt()
                    case ParentCommand.DESCRIBE:
                        self.send(RankWaits(self._describe()))
        except (EOFError, OSError):
            os._exit(1)

    def _interrupt(self) -> None:
        self.interrupted = True
        if task := self.task:
            with contextlib.suppress(RuntimeError):  # The loop has closed meanwhile.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _describe(self) -> RankReport:
        answers: queue.SimpleQueue[RankReport] = queue.SimpleQueue()
        if (task := self.task) and task.get_loop().is_running():
            with contextlib.suppress(RuntimeError, queue.Empty):
                task.get_loop().call_soon_threadsafe(lambda: answers.put(describe_task(task)))
                return answers.get(timeout=BLOCKED_LOOP_TIMEOUT)
        return describe_thread(sys._current_frames()[threading.main_thread().ident or 0])


class RankProgram(Protocol):
    """What each rank of a job runs."""

    def start(self, become_rank: BecomeRank) -> None:
        """Import what the ranks share, call ``become_rank``, and then serve the requests."""


BecomeRank = Callable[[], tuple[ParentChannel, RankProgram]]
"""Forks the ranks. It returns only in a rank, with that rank's channel and its job's program."""


def describe_task(task: asyncio.Task[Any]) -> RankReport:
    """This rank's pending operations, and where ``task`` is suspended. Call it on the loop."""
    from aiompi.diagnostics.rank_report import task_waits
    from aiompi.runtime import describe_waits

    state = describe_waits()._replace(details=_format(coroutine_frames(task.get_coro())))
    if state.waits or state.details:
        return state
    # The main task has returned, and its leftover tasks have been cancelled.
    leftovers = task_waits("a task that was left behind won't end, and waits", asyncio.all_tasks())
    return state._replace(waits=leftovers)


def describe_thread(frame: FrameType) -> RankReport:
    """The stack of a thread that isn't running its loop's callbacks."""
    return RankReport(details=["its event loop is blocked", *_format(stack_frames(frame))])


def _format(frames: list[FrameType]) -> list[str]:
    """A traceback of ``frames``, which have the innermost first."""
    shown = ((frame, frame.f_lineno) for frame in frames[::-1] if not _is_framework(frame))
    return "".join(traceback.StackSummary.extract(shown).format()).splitlines()


def _is_framework(frame: FrameType) -> bool:
    # The spec has a module's real name even while it runs as __main__.
    name = getattr(frame.f_globals.get("__spec__"), "name", "")
    return name.partition(".")[0] in FRAMEWORK_PACKAGES
