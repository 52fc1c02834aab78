"""A rank's end of the connection to its job.

A thread listens, so that a rank answers even while its loop is blocked. When the job's process is
gone the rank ends at once: nobody is left to stop it.
"""

import asyncio
import contextlib
import faulthandler
import os
import queue
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Client
from typing import Any, ClassVar

from aiompi.diagnostics.stall_report import RankReport
from aiompi.testing.messages import DUMP_SIGNAL, Command, Hello, Order, Processes, Waits
from aiompi.testing.stalls import describe_task, describe_thread

LOOP_PATIENCE = 1.0
"""Seconds after which a loop that runs no callback counts as blocked."""


class Link:
    """Orders in, news out."""

    current: ClassVar["Link | None"] = None

    def __init__(self, address: str, rank: int) -> None:
        self.rank = rank
        self.interrupted = False
        self.task: asyncio.Task[Any] | None = None
        """The task that does the work in hand: the one to describe or to cancel."""
        self._connection = Client(address)
        self._sending = threading.Lock()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._pids: dict[int, int] = {}
        self._has_pids = threading.Event()
        Link.current = self
        # A forked child that kept the connection open would hide this rank's death.
        os.register_at_fork(after_in_child=self._connection.close)
        faulthandler.register(DUMP_SIGNAL, 2)
        self.send(Hello(rank, os.getpid()))
        threading.Thread(target=self._listen, name="aiompi-testing", daemon=True).start()

    def send(self, message: object) -> None:
        """Tell the job something, from any thread."""
        with self._sending:
            self._connection.send(message)

    def orders(self) -> Iterator[Any]:
        """The work of each order, until the job says stop."""
        while (order := self._orders.get()) is not None:
            yield order.work

    def process_of(self, rank: int) -> int:
        """A rank's pid. Once the world has been joined, the answer is here or on its way."""
        self._has_pids.wait()
        return self._pids[rank]

    def _listen(self) -> None:
        try:
            while True:
                match self._connection.recv():
                    case Order() as order:
                        self._orders.put(order)
                    case Processes(pids):
                        self._pids = pids
                        self._has_pids.set()
                    case Command.STOP:
                        self._orders.put(None)
                    case Command.INTERRUPT:
                        self._interrupt()
                    case Command.DESCRIBE:
                        self.send(Waits(self._describe()))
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
                return answers.get(timeout=LOOP_PATIENCE)
        return describe_thread(sys._current_frames()[threading.main_thread().ident or 0])
