"""`Pool.serve`: a worker that keeps a connection to each of its gateways, and drains on SIGTERM."""

import asyncio
import logging
import os
import random
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from aiompi._util.arguments import at_least
from aiompi.comm.base import current_rank
from aiompi.errors import ArgumentTypeError, MPIError
from aiompi.pool.functions import check_callable
from aiompi.pool.protocol import HELLO, MANAGER, Channel, Hello, names_of, this_program
from aiompi.pool.worker import Worker
from aiompi.runtime import entry
from aiompi.runtime.client_server import (
    Connection,
    Rejected,
    connect,
    find_secret,
    parse_addresses,
)

log = logging.getLogger("aiompi")

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0
_jitter = random.Random()

_on_sigterm: list[Callable[[], object]] = []
"""A callback for each worker of this process that SIGTERM is to drain."""
_previous_handler: Any = None


async def serve(
    address: str | Sequence[str],
    secret: str | bytes | None,
    concurrency: int,
    functions: Mapping[str, Callable[..., Any]] | None,
    initializer: Callable[[], object] | None,
    handle_signals: bool,
) -> None:
    """See `Pool.serve`."""
    addresses, key = parse_addresses(address), find_secret(secret, "Pool.serve")
    concurrency = at_least(1, concurrency, "Pool.serve: concurrency")
    if initializer is not None:
        check_callable(initializer, "initializer")
    if functions is not None:
        if not (isinstance(functions, Mapping) and all(type(name) is str for name in functions)):
            raise ArgumentTypeError(
                f"Pool.serve: functions is {functions!r}; give a dict from names to functions"
            )
        functions = dict(functions)
        for name, function in functions.items():
            check_callable(function, f"functions[{name!r}]")
    worker = Worker(concurrency, initializer, functions)
    await run_until_drained(worker, Connector(worker, addresses, key).run(), handle_signals)


class Connector:
    """Keeps ``worker`` connected to every address at which a gateway listens."""

    def __init__(self, worker: Worker, addresses: list[str], secret: bytes) -> None:
        self.worker, self.addresses, self.secret = worker, addresses, secret
        self.rejected: set[str] = set()
        self.has_joined = False

    async def run(self) -> None:
        """Run the initializer, and then serve until the worker drains."""
        await self.worker.initialize()
        log.info("Pool: serving the gateways at %s", ", ".join(self.addresses))
        try:
            async with asyncio.TaskGroup() as group:
                for address in self.addresses:
                    group.create_task(self._keep_serving(address), name="aiompi.Pool serves")
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _keep_serving(self, address: str) -> None:
        loop, pause = asyncio.get_running_loop(), FIRST_PAUSE
        while not self.worker.draining:
            if connection := await self._connect(address):
                joined = loop.time()
                await self._serve(address, connection)
                if loop.time() - joined > LONGEST_PAUSE:
                    pause = FIRST_PAUSE
            await asyncio.sleep(_jitter.uniform(pause / 2, pause))
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _connect(self, address: str) -> Connection | None:
        try:
            connection = await connect(
                address, self.secret, allow_pickle=self.worker.functions is None
            )
        except Rejected as error:
            if not self.has_joined and self.rejected | {address} == {*self.addresses}:
                raise MPIError(f"Pool.serve: {error}", error.error_code) from None
            if address not in self.rejected:
                log.warning("Pool: %s", error)
            self.rejected.add(address)
            return None
        except MPIError as error:
            log.debug("Pool: %s", error)
            return None
        self.has_joined = True
        self.rejected.discard(address)
        return connection

    async def _serve(self, address: str, connection: Connection) -> None:
        worker, owner = self.worker, current_rank()
        hello = Hello.here(worker.concurrency)._replace(
            program=this_program(),
            job=0 if owner is None else owner.identity.job,
            names=None if worker.functions is None else names_of(worker.functions),
        )
        log.info("Pool: joined the gateway at %s, over %s", address, connection.transport)
        try:
            channel = Channel(connection.comm, MANAGER, is_manager=False)
            channel.post((HELLO, *hello))
            channel.flush()
            await worker.serve(channel)
        except Exception as error:
            log.warning("Pool: lost the gateway at %s, and will reconnect: %s", address, error)
        else:
            log.info("Pool: the gateway at %s has closed", address)
        finally:
            await connection.close()


async def run_until_drained(
    worker: Worker, serving: Coroutine[Any, Any, None], handle_signals: bool
) -> None:
    """Await ``serving`` until it ends or SIGTERM has drained ``worker``, and stop the worker."""
    terminated = asyncio.Event()

    async def drain() -> None:
        await terminated.wait()
        log.info("Pool: got SIGTERM, and finishes the calls that run")
        await worker.drain()

    def on_sigterm() -> None:
        worker.loop.call_soon_threadsafe(terminated.set)

    with _handling_sigterm(on_sigterm) if handle_signals else nullcontext():
        tasks = [
            asyncio.create_task(serving, name="aiompi.Pool serves"),
            asyncio.create_task(drain(), name="aiompi.Pool waits for SIGTERM"),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            try:
                await asyncio.wait(tasks)
            finally:
                await worker.stop()
    for task in done:
        task.result()


@contextmanager
def _handling_sigterm(callback: Callable[[], object]) -> Iterator[None]:
    """Call back on the first SIGTERM, unless the program handles that signal itself."""
    global _previous_handler
    handler = signal.getsignal(signal.SIGTERM)
    is_free = handler == signal.SIG_DFL or getattr(handler, "__module__", "") == entry.__name__
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (on_main_thread and (is_free or handler is _handle_sigterm)):
        yield
        return
    _on_sigterm.append(callback)
    if is_free:
        _previous_handler = signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        yield
    finally:
        _on_sigterm.remove(callback)
        if not _on_sigterm:
            _restore_handler()


def _handle_sigterm(number: int, frame: object) -> None:
    _restore_handler()
    for callback in _on_sigterm:
        callback()


def _restore_handler() -> None:
    if signal.getsignal(signal.SIGTERM) is _handle_sigterm:
        signal.signal(signal.SIGTERM, _previous_handler)


# A process that a task forks has no worker to drain, and must not ignore `terminate`.
os.register_at_fork(after_in_child=_restore_handler)
