"""`Bootstrap`: what a rank needs from whoever started it.

That is its rank, a key-value exchange with the other ranks, and notices of peers that are gone.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn, TypeVar

from aiompi.bootstrap.exit import ends_in_exception, exit_status, flush_output, status_under_way
from aiompi.errors import MPIError

if TYPE_CHECKING:
    from concurrent.futures import Future

SECRET_SIZE = 32


class RankExit(NamedTuple):
    """How far ``rank`` is on its way out of the current session."""

    rank: int
    state: Literal["leaving", "left", "died"]
    """It is "leaving" during a long flush, in which it still accepts connections."""


class Bootstrap(ABC):
    """One process's connection to its launcher.

    It lasts as long as the process and belongs to no event loop. A process may join and leave
    many times. The time from a join to the next leave is a session; all ranks enter it together.
    """

    job: str
    """A name that all ranks of this job share, and no other job."""
    rank: int
    size: int
    local_size: int
    """How many ranks of the job run on this host."""
    wanted: frozenset[str] = frozenset()
    """The kinds of optional message that the launcher has asked for."""
    brings_notices = True
    """Whether the launcher tells a rank when another is gone."""
    finds_deadlocks = False
    """Whether it wants to be told what this rank has long been ``blocked`` in."""
    on_question: Callable[[int], None] | None = None
    """Called from `poll`, with the number of the question, when it wants to be told that now."""
    postpone: Callable[[Callable[[], int]], bool] | None = None
    """The rank's ``ProgressEngine.postpone``, for what its progress thread must not answer."""
    before_failure: Callable[[], None] | None = None
    """Called before the launcher is told that an exception ends this process."""

    def appnum(self) -> int:
        """Which of the job's commands this rank runs. May wait for the launcher."""
        return 0

    def tell(self, kind: str, **fields: object) -> None:  # noqa: B027 (most launchers want none)
        """Send the launcher a message of a ``wanted`` kind."""

    @abstractmethod
    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        """Begin the next session: publish ``card`` and wait until every rank has.

        ``describe_waits`` gives this rank's part of a stall report, when the launcher asks.
        Raises `MPIError`, naming the rank, if one has ended and so can never enter.
        """

    async def renew(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        """As `enter`, from inside a session, which ends without a notice.

        This default is enough where the launcher brings no notices.
        """
        self.leave(clean=True)
        await self.enter(card, describe_waits)

    @abstractmethod
    def secret(self) -> bytes:
        """32 random bytes that the ranks share for this session alone. Valid after `enter`."""

    @abstractmethod
    def card(self, rank: int) -> bytes:
        """What ``rank`` published for this session. Waits for the launcher, never for a peer."""

    @abstractmethod
    def host(self, rank: int) -> int:
        """A number that the ranks of one host share. Every rank gets the same answer."""

    def announce_failure(self) -> None:  # noqa: B027 (most launchers have no use for it)
        """The exception that is being handled will end the session, after a flush."""

    def announce_leave(self) -> None:  # noqa: B027 (most launchers have no use for it)
        """This rank has begun to leave, and its flush takes long."""

    @abstractmethod
    def leave(self, *, clean: bool) -> None:
        """End the session. Unless ``clean``, this rank counts as dead."""

    def watch(self, ranks: list[int]) -> None:  # noqa: B027 (most launchers bring no notices)
        """Have `poll` report the leaves of ``ranks``, past ones too.

        Unasked, it reports only deaths, the first rank to be leaving, and the first to have left.
        """

    def state_of(self, rank: int) -> str:
        """`watch` one rank, and return its `RankExit.state`, or "". Waits for the launcher."""
        return ""

    @abstractmethod
    def fileno(self) -> int | None:
        """A descriptor that is readable when `poll` has work, if there ever is any."""

    @abstractmethod
    def poll(self) -> list[RankExit]:
        """Answer the launcher and return this session's new notices, without blocking."""

    @abstractmethod
    def abort(self, status: int) -> NoReturn:
        """End the whole job with exit status ``status``."""

    def _at_exit(self) -> None:  # noqa: B027 (most have nothing to do)
        """Tell the launcher that this process ends. A subclass registers it with `atexit`."""

    @abstractmethod
    def disown(self) -> None:
        """Close any channels without telling the launcher, as a forked child must."""


class SingletonBootstrap(Bootstrap):
    """A job of one rank. Each instance is a job of its own."""

    def __init__(self) -> None:
        self.job = f"aiompi-{os.urandom(8).hex()}"
        self.rank = 0
        self.size = self.local_size = 1
        self._card = self._secret = b""

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        self._card, self._secret = card, os.urandom(SECRET_SIZE)

    def secret(self) -> bytes:
        return self._secret

    def card(self, rank: int) -> bytes:
        return self._card

    def host(self, rank: int) -> int:
        return 0

    def leave(self, *, clean: bool) -> None:
        """There is nobody to tell."""

    def fileno(self) -> None:
        return None

    def poll(self) -> list[RankExit]:
        return []

    def abort(self, status: int) -> NoReturn:
        flush_output()
        os._exit(exit_status(status))

    def disown(self) -> None:
        """There is nothing to close."""


class FenceBootstrap(Bootstrap):
    """The base of bootstraps that put their keys, wait at a fence, and then get the others' keys.

    A session's keys carry its number, so nothing of an earlier one can be mistaken for them.
    """

    brings_notices = False
    _session = _exit_status = 0
    _entering = _inside = _disowned = False
    _secret = b""

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        if self._entering or self._inside:
            raise MPIError(f"rank {self.rank} can't join the job twice at once: leave it first")
        self._entering = True
        try:
            self._secret = await self._exchange(card)
            self._inside = True
        finally:
            self._entering = False

    def secret(self) -> bytes:
        return self._secret

    def leave(self, *, clean: bool) -> None:
        self._inside = False
        self._exit_status = 0 if clean else status_under_way()

    def fileno(self) -> int | None:
        return None

    def poll(self) -> list[RankExit]:
        return []

    def disown(self) -> None:
        self._disowned, self._inside = True, False

    @abstractmethod
    async def _exchange(self, card: bytes) -> bytes:
        """Publish ``card``, wait for every rank, and return the next session's secret."""

    def _status_at_exit(self) -> int:
        return 1 if ends_in_exception() else self._exit_status


T = TypeVar("T")


def in_background(call: Callable[[], T]) -> "Future[T]":
    """Run a blocking ``call`` in a daemon thread, which, unlike an executor's, delays no exit."""
    from concurrent.futures import Future  # Not at the top: it would slow the launcher's start.

    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="aiompi bootstrap", daemon=True).start()
    return future
