"""The argument check that begins each call of a `DistArray`.

A call makes all of its collectives at once, so that they are numbered in call order. Their
arguments are lists, which the call fills before it awaits them. However the call ends, it closes
the remaining collectives, which makes them fail on the other ranks.

Each call is an `ArgumentCheck` and one more collective. So ranks that make different calls get an
error, and their call numbers stay equal.
"""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import aiompi as MPI
from aiompi.darray.errors import ERROR_TYPES, BadTypeError, with_call_and_rank

T = TypeVar("T")
Tag = int | str
Pending = Coroutine[Any, Any, T]
COLLECTIVES_PER_CALL = 2
"""The collectives in a call whose operands need no redistribution."""


class ArgumentCheck:
    """A call's first collective, which tells all ranks about a bad argument on any rank.

    ``count`` returns the number of collectives in the whole call.
    """

    def __init__(
        self,
        comm: MPI.Intracomm,
        name: str,
        tag: Tag,
        count: Callable[[], int] = lambda: COLLECTIVES_PER_CALL,
    ) -> None:
        if not isinstance(comm, MPI.Intracomm):
            raise BadTypeError(f"{name}: comm is {comm!r}; give an Intracomm")
        self.comm = comm
        self.name, self.tag, self.count = name, tag, count
        self.messages: list[Any] = []
        self.exchange = comm.alltoall(self.messages, tag=tag)
        self.close = self.exchange.close

    async def run(self, prepare: Callable[[], Awaitable[tuple[str, list[Any] | None]]]) -> Any:
        """Return what each rank sent to this one, or raise the error of the lowest failing rank.

        ``prepare`` checks this rank's arguments. It returns a signature, which is a text that must
        be equal on all ranks, and either None or an object to send to each rank.
        """
        size, own_error, count = self.comm.size, None, self.count()
        try:
            signature, objects = await prepare()
        except MPI.MismatchError:  # from redistributing an operand, so all ranks have it
            raise
        except Exception as error:
            own_error = with_call_and_rank(error, self.name, self.comm.rank)
            self.messages += [
                [ERROR_TYPES.index(type(own_error)), str(own_error), None, count]
            ] * size
        else:
            signature = f"{self.name} {signature}"
            self.messages += [[None, signature, each, count] for each in objects or [None] * size]
        messages = await self._exchange()
        self.messages.clear()
        self._compare_counts([message.pop() for message in messages])
        if own_error is not None:
            raise own_error
        for kind, text, _ in messages:
            if kind is not None:
                raise ERROR_TYPES[kind](text)
        for rank, (_, signature, _) in enumerate(messages):
            if signature != messages[0][1]:
                raise mismatch_error(0, messages[0][1], rank, signature)
        return [each for _, _, each in messages]

    async def _exchange(self) -> Any:
        try:
            return await self.exchange
        except MPI.MismatchError:
            # Another rank called a plain collective, so its call numbers now differ from ours. A
            # call with an invalid tag makes all later calls raise, so that none matches wrongly.
            no_tag: Any = None
            with contextlib.suppress(MPI.MPIError):
                await self.comm.barrier(tag=no_tag)
            raise

    def _compare_counts(self, counts: list[int]) -> None:
        """If the ranks' calls differ in their number of collectives, even them up and raise."""
        most, least = max(counts), min(counts)
        if most != least:
            for _ in range(most - counts[self.comm.rank]):
                self.comm.barrier(tag=self.tag).close()
            raise mismatch_error(
                counts.index(most),
                "with distributed arguments that must be redistributed",
                counts.index(least),
                "with fewer of them",
            )


def mismatch_error(
    rank: int, signature: str, other_rank: int, other_signature: str
) -> MPI.MismatchError:
    """The error for two ranks whose calls differ."""
    text = f"rank {rank} called {signature}, but rank {other_rank} called {other_signature}"
    return MPI.MismatchError(text, MPI.ERR_NOT_SAME)
