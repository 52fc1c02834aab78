"""`run_ranks`: call one function on every rank of a new job, from a running loop.

The job is driven by a thread of its own, so the caller's loop never waits for a process.
"""

import asyncio
import contextlib
import pickle
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from aiompi.errors import ArgumentTypeError, MPIError, ProcFailedError
from aiompi.testing.job import Job
from aiompi.testing.link import Link
from aiompi.testing.messages import Done, Failure, Joined, Program
from aiompi.testing.options import DEFAULT_TIMEOUT, Options
from aiompi.testing.outcome import Outcome
from aiompi.testing.shipping import Parcel, open_reply, refuse_while_loading

T = TypeVar("T")


async def run_ranks(
    main: Callable[..., Awaitable[T]],
    n: int,
    *args: object,
    timeout: float | None = DEFAULT_TIMEOUT,
    transport: str | None = None,
    on_failure: Literal["abort", "continue"] = "abort",
    env: Mapping[str, str] | None = None,
) -> list[T]:
    """Run ``await main(comm, *args)`` on ``n`` new processes; return the results in rank order.

    ``main``, ``args`` and the results travel by pickle, so ``main`` must be defined at the top of
    a module or script. A script must make this call under ``if __name__ == "__main__":``.
    ``transport`` is as the launcher's ``--transport``, and ``env`` adds to the ranks' environment.

    If ranks fail, the exception that started it is raised here, with a note that gives its rank
    and traceback. A rank's death raises `ProcFailedError`. ``timeout`` seconds after all ranks
    have joined, `TimeoutError` says what each one waits for. With ``on_failure="continue"`` the
    other ranks run to their end first, and a rank that was killed or exited is no error: its
    place in the list holds a `ProcFailedError`.

    Cancelling the call cancels ``main`` on every rank, and kills those that still run two seconds
    later. However the call ends, its processes and files are gone by then.
    """
    refuse_while_loading()
    options = Options.checked(n, timeout, transport, on_failure, env)
    parcel = _pack(main, args)
    job = Job(_CallOnce(), options.size, options.env)

    def drive() -> Outcome:
        with contextlib.closing(job):
            return job.run(parcel, options)

    executor = ThreadPoolExecutor(1, "aiompi-run-ranks")
    driving = asyncio.get_running_loop().run_in_executor(executor, drive)
    executor.shutdown(wait=False)
    try:
        await asyncio.wait([driving])
    except asyncio.CancelledError:
        job.cancel()
        while not driving.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([driving])
        driving.exception()  # Retrieved, so that asyncio doesn't log it.
        raise
    return _results(driving.result())


def _pack(main: object, args: tuple[object, ...]) -> Parcel:
    if not callable(main):
        raise ArgumentTypeError(
            f"run_ranks: main={main!r}: expected an async function, not yet called"
        )
    try:
        return Parcel.of((main, args))
    except Exception as error:
        raise ArgumentTypeError(
            f"run_ranks can't pickle {getattr(main, '__qualname__', main)} and its arguments for "
            f"the ranks: {error}. Functions and classes must be at the top of a module or script."
        ) from error


def _results(outcome: Outcome) -> list[Any]:
    cause = outcome.cause
    error: BaseException
    if outcome.crash is not None:
        error, cause = ProcFailedError(f"run_ranks: {outcome.crash}", outcome.dead), None
    elif cause is not None:
        error = _rebuild(cause)
    elif outcome.stall is not None:
        error = TimeoutError(f"run_ranks {outcome.stall}")
    else:
        return [
            open_reply(outcome.results[rank])
            if rank in outcome.results
            else ProcFailedError(f"rank {rank} died", [rank])
            for rank in range(outcome.size)
        ]
    if others := outcome.other_failures(cause):
        error.add_note(f"Other failures:\n{others}")
    raise error


def _rebuild(failure: Failure) -> BaseException:
    pickled, formatted = failure.detail
    error: BaseException = MPIError(f"rank {failure.rank} raised {failure.summary}")
    # Any exception class may fail to unpickle; the summary and traceback still say it all.
    with contextlib.suppress(Exception):
        error = open_reply(pickled)
    error.add_note(f"Raised on rank {failure.rank}:\n{formatted.rstrip()}")
    return error


class _CallOnce(Program):
    """A rank's side of `run_ranks`."""

    def serve(self, link: Link) -> None:
        from aiompi.runtime import run

        for parcel in link.orders():
            call = _Call(link)
            try:
                main, args = parcel.open()
                run(call.make, main, args)
            except BaseException as error:
                call.report(error)
            link.send(Done(call.result))


class _Call:
    def __init__(self, link: Link) -> None:
        self.result = b""
        self._link = link
        self._reported = False

    async def make(
        self, comm: object, main: Callable[..., Awaitable[object]], args: tuple[object, ...]
    ) -> None:
        self._link.task = asyncio.current_task()
        self._link.send(Joined())
        try:
            self.result = _pickle_result(await main(comm, *args))
        except Exception as error:
            self.report(error)  # While the peers still know nothing, so that it comes first.
            raise

    def report(self, error: BaseException) -> None:
        if self._reported:
            return
        self._reported = True
        pickled = b""
        # A SystemExit or CancelledError of a rank must not act as the caller's own.
        if isinstance(error, Exception):
            with contextlib.suppress(Exception):
                pickled = pickle.dumps(error)
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        formatted = "".join(traceback.format_exception(type(error), error, own_frames))
        self._link.send(Failure.of(self._link.rank, error, (pickled, formatted)))


def _pickle_result(result: object) -> bytes:
    try:
        return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise ArgumentTypeError(
            f"run_ranks can't pickle the {type(result).__name__} that main returned: {error}"
        ) from error
