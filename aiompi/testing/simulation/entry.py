"""`simulate`: the caller's side of a simulation."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from aiompi.comm.base import simulated_rank
from aiompi.comm.communicator import Intracomm
from aiompi.errors import ArgumentTypeError, MPIError
from aiompi.testing.options import DEFAULT_TIMEOUT
from aiompi.testing.simulation.forgotten import watch
from aiompi.testing.simulation.run import Run
from aiompi.testing.simulation.scenario import Scenario

T = TypeVar("T")

PATIENCE = 0.5
"""Real seconds for a run that was asked to stop, before a rank that blocks is interrupted."""
ATTEMPTS = 20
"""After this many, a thread is in a system call that may never return, and is left behind."""


async def simulate(
    main: Callable[..., Awaitable[T]],
    *args: Any,
    ranks: int,
    seed: int = 0,
    strict: bool | None = None,
    hosts: int | Sequence[int] | None = None,
    latency: float | None = None,
    env: Mapping[str, str | int | float] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    on_failure: str = "abort",
    allow_pickle: bool = True,
) -> list[T]:
    """Run ``main(comm, *args)`` on ``ranks`` simulated ranks, and return their results in order.

    The ranks share a private event loop with virtual time, in another thread. ``seed`` decides
    every delay, the order in which ranks run, and their hosts unless ``hosts`` gives a count or a
    number for each rank. With ``latency``, every frame takes exactly that many seconds. ``strict``
    makes every send synchronous, and ``env`` holds ``AIOMPI_*`` settings for this run. With
    ``on_failure="continue"`` the others outlive a `kill`, and a `ProcFailedError` takes the
    killed rank's place in the list.

    The first exception of a rank ends the run, and is raised here with a note that names the rank
    and the seed. `DeadlockError` is raised when no rank can go on, and `TimeoutError` after
    ``timeout`` seconds of real time; both say who waits for whom. Cancelling this cancels every
    rank, and waits for them to end.
    """
    __tracebackhide__ = True
    if inspect.iscoroutine(main):
        main.close()
    if not callable(main):
        raise ArgumentTypeError(
            f"give simulate the function itself, as in simulate(main, ranks=4), not {main!r}"
        )
    scenario = Scenario.checked(
        ranks,
        seed=seed,
        strict=strict,
        hosts=hosts,
        latency=latency,
        env=env,
        timeout=timeout,
        on_failure=on_failure,
        allow_pickle=allow_pickle,
    )
    return await play(lambda comm: main(comm, *args), scenario)


async def play(program: Callable[[Intracomm], Awaitable[T]], scenario: Scenario) -> list[T]:
    """`simulate`, once its arguments have been checked."""
    __tracebackhide__ = True
    if simulated_rank.get() is not None:
        raise MPIError("a simulated rank can't start a simulation of its own")
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()

    def on_end() -> None:
        with contextlib.suppress(RuntimeError):  # the caller gave up on us, and closed its loop
            loop.call_soon_threadsafe(ended.set_result, None)

    run = Run(program, scenario, on_end)
    with watch:
        run.start()
        try:
            limit = None if math.isinf(scenario.timeout) else scenario.timeout
            await asyncio.wait([ended], timeout=limit)
        except asyncio.CancelledError:
            await _stop(run, ended, timed_out=False)
            raise
        except BaseException:
            run.stop(timed_out=False)
            raise
        await _stop(run, ended, timed_out=True)
    if run.failure is not None:
        raise run.failure
    if not ended.done():
        raise TimeoutError(f"{run.overdue()} ({scenario}): a thread of it is blocked")
    return run.results


async def _stop(run: Run, ended: asyncio.Future[None], *, timed_out: bool) -> None:
    """See to it that the run has ended, whatever further cancellations come."""
    cancellation = None
    if not ended.done():
        run.stop(timed_out)
    attempts = 0
    while not ended.done() and attempts < ATTEMPTS:
        try:
            await asyncio.wait([ended], timeout=PATIENCE)
        except asyncio.CancelledError as error:
            cancellation = error
            continue
        attempts += 1
        if not ended.done():
            run.insist()
    if ended.done():
        for thread in run.scheduler.threads:
            thread.join()  # each has only to return
    if cancellation is not None:
        raise cancellation
