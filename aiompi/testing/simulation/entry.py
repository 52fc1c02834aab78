"""`simulate`: starts a simulation in another thread, waits for it, and stops it if necessary."""

import asyncio
import contextlib
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from aiompi.comm.base import simulated_rank
from aiompi.comm.communicator import COMM_SELF, COMM_WORLD, Intracomm
from aiompi.diagnostics import unawaited
from aiompi.errors import ArgumentTypeError, MPIError
from aiompi.testing.options import DEFAULT_TIMEOUT
from aiompi.testing.simulation.job import Simulation
from aiompi.testing.simulation.scenario import Scenario


def _on_unawaited_call(error: MPIError) -> bool:
    """Fail the simulation in which an ``await`` was forgotten."""
    rank = simulated_rank.get()
    if rank is not None and not rank.halted:
        # Between two turns, since the collector may have interrupted anything.
        simulation = rank.simulation
        simulation.scheduler.call_from_thread(partial(simulation.fail, error, rank.number))
    return rank is not None


T = TypeVar("T")

STOP_TIMEOUT = 0.5
"""Real seconds for a simulation to stop, before a rank that blocks is interrupted."""
STOP_ATTEMPTS = 20
"""After this many interruptions, a thread is assumed stuck in a system call, and abandoned."""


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
    """Run ``await main(comm, *args)`` on simulated ranks in this process, and return their results.

    The ranks use the real matching, protocol and collectives over an in-memory transport. They
    share a private event loop in another thread, and also the module globals and ``args``. That
    loop has no sockets, pipes, subprocesses or signal handlers.

    Time is virtual for ``asyncio.sleep``, timeouts, ``loop.time()`` and ``Wtime()``. It starts at
    0, and jumps to the next event when no rank is ready. Computing takes no virtual time, and the
    simulation pauses during an ``asyncio.to_thread`` call, unless that call waits. A seed gives the
    same run in every process for one version of aiompi and Python, apart from real clocks, unseeded
    random numbers, other threads and the order of sets.

    Args:
        main: An async function. Nothing is pickled, so it may be a closure.
        *args: More arguments for ``main``.
        ranks: The number of ranks.
        seed: Decides every delay, the order in which ready ranks run, and the ranks' hosts.
        strict: If true, every send waits for its receive. The default is ``AIOMPI_STRICT``.
        hosts: A number of hosts, or a host number for each rank. By default the seed decides.
        latency: If given, every frame takes exactly this many seconds, all ranks start at time 0,
            and connections have no capacity limit. A call's time then counts its rounds.
        env: ``AIOMPI_*`` settings for this run, on top of the process's own.
        timeout: Seconds of real time, or None for no limit.
        on_failure: With "continue", the other ranks survive a `kill`, and the result of the killed
            rank is a `ProcFailedError`.
        allow_pickle: As for `aiompi.run`.

    Returns:
        The results of ``main``, in rank order.

    Raises:
        Exception: The first exception of a rank, with a note that names the rank and the seed. The
            other ranks are cancelled, and can no longer communicate.
        DeadlockError: No rank can make progress. The message says which rank waits for which. A
            pending timer counts as possible progress.
        TimeoutError: The timeout passed. The message has the same report.
        ProcFailedError: A rank was killed, and ``on_failure`` is "abort".
        MPIError: An argument is invalid, or a rank forgot an ``await`` or called ``Abort``.

    If cancelled, it cancels every rank and waits for them to end. A thread that stays in one system
    call for 10 seconds after that is abandoned.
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
    return await run_scenario(lambda comm: main(comm, *args), scenario)


async def run_scenario(program: Callable[[Intracomm], Awaitable[T]], scenario: Scenario) -> list[T]:
    """`simulate`, once its arguments have been checked."""
    __tracebackhide__ = True
    if simulated_rank.get() is not None:
        raise MPIError("a simulated rank can't start a simulation of its own")
    # If this process has joined a job, these cache its contexts. Now each call must look.
    COMM_WORLD._context = COMM_SELF._context = None
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()

    def on_end() -> None:
        with contextlib.suppress(RuntimeError):  # the caller has closed its loop
            loop.call_soon_threadsafe(ended.set_result, None)

    simulation = Simulation(program, scenario, on_end)
    with contextlib.ExitStack() as stack:
        unawaited.install(_on_unawaited_call)
        stack.callback(unawaited.uninstall, _on_unawaited_call)
        simulation.start()
        try:
            limit = None if math.isinf(scenario.timeout) else scenario.timeout
            await asyncio.wait([ended], timeout=limit)
        except asyncio.CancelledError:
            await _stop(simulation, ended, timed_out=False)
            raise
        except BaseException:
            simulation.stop(timed_out=False)
            raise
        await _stop(simulation, ended, timed_out=True)
    if simulation.failure is not None:
        raise simulation.failure
    if not ended.done():
        raise TimeoutError(
            f"{simulation.timeout_message()} ({scenario}): a thread of it is blocked"
        )
    return simulation.results


async def _stop(simulation: Simulation, ended: asyncio.Future[None], *, timed_out: bool) -> None:
    """Make sure that the simulation has ended. Further cancellations are raised afterwards."""
    cancellation = None
    if not ended.done():
        simulation.stop(timed_out)
    attempts = 0
    while not ended.done() and attempts < STOP_ATTEMPTS:
        try:
            await asyncio.wait([ended], timeout=STOP_TIMEOUT)
        except asyncio.CancelledError as error:
            cancellation = error
            continue
        attempts += 1
        if not ended.done():
            simulation.interrupt_blocked_rank()
    if ended.done():
        for thread in simulation.scheduler.threads:
            thread.join()  # each is about to return
    if cancellation is not None:
        raise cancellation
