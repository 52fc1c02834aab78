"""What makes a call of several collectives behave as one.

All its collectives are called, and so numbered, when it is; their arguments are lists that it
fills before it awaits them. However it ends, it closes those that are left, which fails them on
the other ranks. Each call on an array's communicator is an `Opening` and one more collective, so
ranks that make different calls get an error and stay in step.
"""

import asyncio
import contextlib
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

import aiompi as MPI
from aiompi.darray.errors import KINDS, BadTypeError, blamed

T = TypeVar("T")
Tag = int | str
Pending = Coroutine[Any, Any, T]
PLACES = 2
"""The collectives in a call whose operands need no redistribution."""


class Call(Coroutine[Any, Any, T]):
    """Runs ``body``, and then ``cleanups``: those even if it is cancelled before it has begun."""

    def __init__(
        self, name: str, body: Callable[[], Pending[T]], *cleanups: Callable[[], object]
    ) -> None:
        self.__name__ = self.__qualname__ = name
        self.body = body
        self.cleanups = list(cleanups)
        self.running: Pending[T] | None = None
        self.awaited = False
        self.loop = asyncio._get_running_loop()

    def __repr__(self) -> str:
        return f"<coroutine {self.__name__}(...)>"

    def __await__(self) -> Generator[Any, Any, T]:
        self.awaited = True
        iterator: Any = self
        awaited: Generator[Any, Any, T] = iterator
        return awaited

    def __iter__(self) -> Any:
        if not self.awaited:
            self.close()
            raise TypeError(f"{self!r} must be awaited before its result is iterated over")
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        try:
            return self._begun().send(value)
        except BaseException:
            clean_up(self.cleanups)
            raise

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        try:
            return self._begun().throw(error if value is None else value)
        except BaseException:
            clean_up(self.cleanups)
            raise

    def close(self) -> None:
        try:
            self._begun().close()
        finally:
            clean_up(self.cleanups)

    def _begun(self) -> Pending[T]:
        if self.running is None:
            self.running = self.body()
        return self.running

    def __del__(self) -> None:
        if self.cleanups and self.loop is not None and not self.loop.is_closed():
            # The collector may run anywhere.
            self.loop.call_soon_threadsafe(clean_up, self.cleanups)
        if self.running is None:
            # In the words of a forgotten collective, so that it fails the job as one does.
            message = f"coroutine 'Collective.{self.__name__}' was never awaited"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def clean_up(cleanups: list[Callable[[], object]]) -> None:
    while cleanups:
        cleanups.pop(0)()


class Opening:
    """A call's first collective, in which all ranks learn of any rank's bad argument.

    ``places`` gives the number of collectives in the whole call.
    """

    def __init__(
        self, comm: MPI.Intracomm, name: str, tag: Tag, places: Callable[[], int] = lambda: PLACES
    ) -> None:
        if not isinstance(comm, MPI.Intracomm):
            raise BadTypeError(f"{name}: comm is {comm!r}; give an Intracomm")
        self.comm = comm
        self.name, self.tag, self.places = name, tag, places
        self.letters: list[Any] = []
        self.exchange = comm.alltoall(self.letters, tag=tag)
        self.close = self.exchange.close

    async def run(self, prepare: Callable[[], Awaitable[tuple[str, list[Any] | None]]]) -> Any:
        """Return what each rank sent to this one, or raise the lowest rank's error.

        ``prepare`` checks this rank's arguments. It returns words for those that must be the same
        on all ranks, and an object for each rank, if it has any.
        """
        size, own_error, places = self.comm.size, None, self.places()
        try:
            words, objects = await prepare()
        except MPI.MismatchError:  # in the redistribution of an operand, where all ranks had it
            raise
        except Exception as error:
            own_error = blamed(error, self.name, self.comm.rank)
            self.letters += [[KINDS.index(type(own_error)), str(own_error), None, places]] * size
        else:
            words = f"{self.name} {words}"
            self.letters += [[None, words, each, places] for each in objects or [None] * size]
        letters = await self._exchange()
        self.letters.clear()
        self._compare_places([letter.pop() for letter in letters])
        if own_error is not None:
            raise own_error
        for kind, text, _ in letters:
            if kind is not None:
                raise KINDS[kind](text)
        for rank, (_, words, _) in enumerate(letters):
            if words != letters[0][1]:
                raise disagreement(0, letters[0][1], rank, words)
        return [each for _, _, each in letters]

    async def _exchange(self) -> Any:
        try:
            return await self.exchange
        except MPI.MismatchError:
            # A rank that made a plain collective took one place only, and can't know of the others.
            # A refused tag makes all later calls raise, where they would pair with the wrong ones.
            no_tag: Any = None
            with contextlib.suppress(MPI.MPIError):
                await self.comm.barrier(tag=no_tag)
            raise

    def _compare_places(self, places: list[int]) -> None:
        """If the ranks' calls differ in length, fill up the shorter ones, and raise."""
        most, least = max(places), min(places)
        if most != least:
            for _ in range(most - places[self.comm.rank]):
                self.comm.barrier(tag=self.tag).close()
            raise disagreement(
                places.index(most),
                "with distributed arguments that must be redistributed",
                places.index(least),
                "with fewer of them",
            )


def disagreement(rank: int, words: str, other_rank: int, other_words: str) -> MPI.MismatchError:
    """The error of two ranks whose calls differ."""
    text = f"rank {rank} called {words}, but rank {other_rank} called {other_words}"
    return MPI.MismatchError(text, MPI.ERR_NOT_SAME)
