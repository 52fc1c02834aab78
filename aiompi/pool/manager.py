"""The caller's side of a pool: one queue of tasks, and who holds which.

A task waits here until a worker is free, so that it can be cancelled for certain and the load stays
even. Only tasks that are known to be quick are sent ahead. A worker holds a task until it answers,
even a cancelled one, since a thread may still be busy with it.
"""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import aiompi as MPI
from aiompi.core.context import derive_id
from aiompi.core.scopes import REMEMBERED_ABORTS, drop_messages
from aiompi.errors import MPIError, PeerLeftError, ProcFailedError
from aiompi.pool.packing import size_of
from aiompi.pool.protocol import ANSWERS, NOT_RUN, ORDERS, RETURNED, Answer, Orders, say_goodbye
from aiompi.pool.recovery import CallCounts
from aiompi.pool.tasks import BYTES_A_MICROSECOND, FULL, Task


class Seat:
    """What the manager knows of one worker."""

    def __init__(self, rank: int, concurrency: int) -> None:
        self.rank = rank
        self.concurrency = concurrency
        self.held: dict[int, Task] = {}
        self.load = 0
        self.orders = Orders()
        self.has_news = asyncio.Event()
        self.dismissed = False

    def give(self, task: Task, cost: int) -> None:
        function = task.function
        task.rank, task.charged = self.rank, cost
        self.held[task.number] = task
        self.load += cost
        order = task.number, function.packed, task.arguments, function.is_async, task.scope
        self.orders.tasks.append(order)
        self.has_news.set()

    def take_orders(self) -> Orders:
        self.has_news.clear()
        orders, self.orders = self.orders, Orders()
        return orders

    def count_as_slow(self) -> None:
        """Send nothing more ahead of the tasks that it holds."""
        for task in self.held.values():
            task.charged = FULL
        self.load = FULL * len(self.held)

    def dismiss(self) -> None:
        self.dismissed = True
        self.has_news.set()


class Manager:
    """Serves the workers of ``comm`` whose ranks are the keys of ``concurrencies``."""

    def __init__(self, comm: "MPI.Comm", concurrencies: Mapping[int, int], retries: int) -> None:
        self.comm = comm
        self.retries = retries
        self.loop = asyncio.get_running_loop()
        self.seats = {rank: Seat(rank, count) for rank, count in concurrencies.items()}
        """The workers that are still there."""
        self.slots = sum(concurrencies.values())
        self.free = OrderedDict(self.seats)
        """Those that could start a task now, in the order of their turns."""
        self.roomy = OrderedDict(self.seats)
        """Those that a quick task may be sent ahead to."""
        self.dead: list[int] = []
        self.queue: deque[Task] = deque()
        self.unended: dict[int, Task] = {}
        self.drained = asyncio.Event()
        self.numbers = itertools.count()
        self.dispatch_due = False
        self.context = comm._live()
        self.turns = asyncio.Semaphore(min(concurrencies.values()))
        """A run that waited in a worker's queue would begin before an earlier one's recovery."""
        self.runs = 0
        """Those that wait for their turn included."""
        self.workers = len(concurrencies)
        self.running: dict[int, CallCounts] = {}
        self.recovering: dict[int, CallCounts] = {}
        self.recovered = asyncio.Event()
        self.aborted: deque[int] = deque(maxlen=REMEMBERED_ABORTS)
        self.conversations = [
            self.loop.create_task(side(seat), name=name)
            for seat in self.seats.values()
            # A stall report shows a listener's name in place of its receive.
            for side, name in (
                (self._speak, "Pool: orders"),
                (self._listen, "aiompi.Pool listens to a worker"),
            )
        ]

    def start(self, task: Task, rank: int | None = None) -> None:
        """Queue ``task`` for any worker, or send it to ``rank`` as its part of a `run`."""
        task.number = next(self.numbers)
        self.unended[task.number] = task
        if rank is not None:
            self.seats[rank].give(task, FULL)
            self._file(self.seats[rank])
            return
        self.queue.append(task)
        if not self.dispatch_due:
            self.dispatch_due = True
            self.loop.call_soon(self._dispatch)

    def cancel(self, task: Task) -> None:
        """Nothing happens to a task that has ended."""
        if task.ended:
            return
        self._forget(task)
        if task.rank in self.seats:
            seat = self.seats[task.rank]
            seat.orders.cancelled.append(task.number)
            seat.has_news.set()

    @asynccontextmanager
    async def run(self) -> AsyncIterator[int]:
        """Give the number of a `run_all`, of which the block must start a task on every worker.

        If the block raises, the workers are brought back in step before the next one begins.
        """
        self.runs += 1
        try:
            async with self.turns:
                await self._wait_for_recovery()
                while self.aborted:  # until now, the caller could still receive them
                    drop_messages(self.context.peer_table, self.aborted.popleft())
                number = derive_id(self.context.id, "run_all", next(self.numbers))
                self.running[number] = CallCounts(number, self.workers)
                try:
                    yield number
                except BaseException:
                    self._abort(number)
                    raise
                if number in self.running:
                    del self.running[number]
                    for seat in self.seats.values():
                        seat.orders.succeeded.append(number)
                        seat.has_news.set()
        finally:
            self.runs -= 1
            self.drained.set()

    def _abort(self, number: int) -> None:
        if number in self.running:
            self.aborted.append(number)
            self.recovering[number] = self.running.pop(number)
            for seat in self.seats.values():
                seat.orders.aborted.append(number)
                seat.has_news.set()
            self._review_recovery()

    def _review_recovery(self) -> None:
        for number, counts in list(self.recovering.items()):
            if counts.finished >= self.seats.keys():
                del self.recovering[number]
                for rank, missed in counts.missed(self.seats).items():
                    self.seats[rank].orders.missed.append(missed)
                    self.seats[rank].has_news.set()
                self.recovered.set()

    async def _wait_for_recovery(self) -> None:
        while self.recovering:
            self.recovered.clear()
            await self.recovered.wait()

    async def drain(self) -> None:
        """Wait until every task has ended."""
        while self.unended or self.runs:
            self.drained.clear()
            await self.drained.wait()

    async def stop(self, patience: float | None) -> bool:
        """Fail what is left, dismiss the workers, and say whether they all answered in time."""
        for task in list(self.unended.values()):
            self._fail(task, MPIError(f"Pool: closed before {task.function.name} had ended"))
        for number in list(self.running):
            self._abort(number)
        try:
            async with asyncio.timeout(patience):
                await self._wait_for_recovery()  # the workers' communicators outlive the pool
                for seat in self.seats.values():
                    seat.dismiss()
                await asyncio.wait(self.conversations)
        except TimeoutError:
            return False
        else:
            return True
        finally:
            for conversation in self.conversations:
                conversation.cancel()

    def nobody_left(self) -> MPIError:
        """The error for a task that no worker can run."""
        if self.dead:
            return ProcFailedError(f"Pool: no worker is left; ranks {self.dead} died", self.dead)
        return PeerLeftError("Pool: no worker is left; they have all left")

    def _dispatch(self) -> None:
        self.dispatch_due = False
        queue = self.queue
        while queue:
            task = queue[0]
            if task.ended:
                queue.popleft()
            elif not self.seats:
                self._fail(task, self.nobody_left())
            else:
                cost = task.cost()
                takers = self.free or (self.roomy if cost < FULL else None)
                if not takers:
                    return
                seat = next(iter(takers.values()))
                takers.move_to_end(seat.rank)
                seat.give(queue.popleft(), cost)
                self._file(seat)

    def _file(self, seat: Seat) -> None:
        if len(seat.held) < seat.concurrency:
            self.free[seat.rank] = seat
        else:
            self.free.pop(seat.rank, None)
        if seat.load < FULL * seat.concurrency:
            self.roomy[seat.rank] = seat
        else:
            self.roomy.pop(seat.rank, None)

    def _forget(self, task: Task) -> None:
        task.ended, task.arguments = True, b""
        del self.unended[task.number]
        if not self.unended:
            self.drained.set()

    def _fail(self, task: Task, error: MPIError) -> None:
        task.value = error
        self._forget(task)
        task.on_end(task)

    def _requeue(self, tasks: list[Task]) -> None:
        for task in sorted(tasks, key=lambda task: -task.number):
            task.rank = None
            self.queue.appendleft(task)

    async def _speak(self, seat: Seat) -> None:
        with suppress(MPIError):  # `_listen` hears of it too, after the answers that had arrived
            try:
                while await seat.has_news.wait() and not seat.dismissed:
                    await self.comm.send(seat.take_orders(), seat.rank, ORDERS)
                if seat.orders.missed:
                    await self.comm.send(Orders(missed=seat.orders.missed), seat.rank, ORDERS)
            finally:
                await say_goodbye(self.comm, seat.rank, ORDERS)

    async def _listen(self, seat: Seat) -> None:
        cause: MPIError = PeerLeftError("it has left the pool")
        try:
            while answers := await self.comm.recv(source=seat.rank, tag=ANSWERS):
                self._settle(seat, answers.tasks)
                for tally in answers.tallies:
                    if counts := self.running.get(tally.number) or self.recovering.get(
                        tally.number
                    ):
                        counts.add(seat.rank, tally)
                        self._review_recovery()
                del answers  # or an idle pool would keep its last results alive
        except MPIError as error:
            cause = error
        finally:
            self._lose(seat, cause)

    def _settle(self, seat: Seat, answers: list[Answer]) -> None:
        handed_back = []
        for number, outcome, value, cost in answers:
            task = seat.held.pop(number)
            seat.load -= task.charged
            pace = task.function.pace
            if task.ended:
                continue
            if outcome == NOT_RUN:
                pace.cost = FULL
                handed_back.append(task)
                continue
            if outcome == RETURNED:
                cost += size_of(value) // BYTES_A_MICROSECOND
            pace.record(cost)
            task.outcome, task.value = outcome, value
            self._forget(task)
            task.on_end(task)
        if handed_back:
            seat.count_as_slow()
            self._requeue(handed_back)
        self._file(seat)
        self._dispatch()

    def _lose(self, seat: Seat, cause: MPIError) -> None:
        """Any task that the worker held may have run, so each of them uses up a try."""
        seat.dismiss()
        for table in (self.seats, self.free, self.roomy):
            table.pop(seat.rank, None)
        self.slots -= seat.concurrency
        self._review_recovery()
        if isinstance(cause, ProcFailedError):
            self.dead.append(seat.rank)
        retried = []
        for task in seat.held.values():
            task.deaths += 1
            if task.ended:
                continue
            if task.deaths <= self.retries and self.seats and not task.scope:
                retried.append(task)
            else:
                self._fail(task, self._loss_of(task, cause))
        self._requeue(retried)
        self._dispatch()

    def _loss_of(self, task: Task, cause: MPIError) -> MPIError:
        assert task.rank is not None
        tries = "" if task.scope else f" (try {task.deaths}, with retries={self.retries})"
        held = f"while it held {task.function.name}{tries}"
        if isinstance(cause, ProcFailedError):
            return ProcFailedError(f"Pool: rank {task.rank} died {held}", [task.rank])
        return type(cause)(f"Pool: rank {task.rank} was lost {held}: {cause}")
