"""A worker's side of a pool.

Orders join one queue, from which ``concurrency`` lanes take them. A lane runs a coroutine function
on the loop. For a plain function it turns to its thread, which then keeps taking from the queue
until that is empty, so a batch costs one hand-over. Whoever pops a job answers for it: the two
deques are all that the threads and the loop share, and their ends are atomic.
"""

import asyncio
import contextvars
import traceback
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import perf_counter_ns
from types import CoroutineType
from typing import Any

import aiompi as MPI
from aiompi.core.rank import Rank
from aiompi.core.scopes import Scope, current_scope
from aiompi.errors import MPIError
from aiompi.pool.packing import detached, pack, unpack
from aiompi.pool.protocol import (
    ANSWERS,
    NOT_RUN,
    ORDERS,
    RAISED,
    RETURNED,
    Answer,
    Answers,
    Order,
    Orders,
    Packed,
    say_goodbye,
)
from aiompi.pool.recovery import Tally, catch_up, take_tally
from aiompi.pool.tasks import is_async, name_of
from aiompi.pool.threads import LastingThread

MANAGER = 0
PATIENCE = 0.05
"""Seconds after which tasks that were sent ahead, and have not begun, go back to the manager."""
LINGER = 2_000_000
"""Nanoseconds for which an answer, or the loop, waits for the jobs that were sent ahead."""


class Job:
    """An order that has not been answered."""

    def __init__(self, order: Order) -> None:
        self.number, self.packed_function, self.arguments, self.is_async, self.run = order
        self.scope: Scope | None = None
        self.function: Any = None
        self.began = 0
        self.cancelled = False
        self.coroutine: Coroutine[Any, Any, Any] | None = None
        """What a plain function returned, for the loop to run."""
        self.running: asyncio.Task[Job | None] | None = None


class Worker:
    """Runs what rank 0 of ``comm`` sends."""

    def __init__(
        self, comm: "MPI.Comm", concurrency: int, initializer: Callable[[], object] | None = None
    ) -> None:
        self.comm = comm
        self.owner = Rank.of(comm._live())
        self.concurrency = concurrency
        self.initializer = initializer or (lambda: None)
        self.loop = asyncio.get_running_loop()
        self.jobs: dict[int, Job] = {}
        self.queue: deque[Job] = deque()
        self.lanes: list[asyncio.Task[None]] = []
        self.idle: list[asyncio.Future[None]] = []
        self.answers: deque[Answer] = deque()
        self.scopes: dict[int, Scope] = {}
        """Of each `run_all` that is not over on all workers."""
        self.tallies: list[Tally] = []
        self.has_answers = asyncio.Event()
        self.wake_due = False
        self.timer: asyncio.TimerHandle | None = None
        self.stopping = False
        self.last_function: tuple[Packed | None, Any] = None, None

    async def serve(self) -> None:
        """Until the manager says to stop. However this ends, the manager is told."""
        speaker = self.loop.create_task(self._speak(), name="Pool: answers")
        try:
            while orders := await self.comm.recv(source=MANAGER, tag=ORDERS):
                self._accept(orders)
                del orders  # or an idle worker would keep its last arguments alive
        except asyncio.CancelledError:
            # A signal stops the manager too, and its goodbye is no lost message.
            with suppress(MPIError):
                self.comm.discard(MANAGER, ORDERS)
            raise
        finally:
            self.stopping = True
            self.queue.clear()
            for scope in self.scopes.values():
                scope.end()
            if self.timer is not None:
                self.timer.cancel()
            for task in (speaker, *self.lanes):
                task.cancel()
            await asyncio.wait([speaker, *self.lanes])
            await say_goodbye(self.comm, MANAGER, ANSWERS)

    def _accept(self, orders: Orders) -> None:
        jobs = [Job(order) for order in orders.tasks]
        for job in jobs:
            self.jobs[job.number] = job
            if job.packed_function is None:
                job.is_async = is_async(self.initializer)
            if job.run:
                job.scope = self.scopes[job.run] = Scope(
                    self.owner.peer_table, job.run, "a run_all", self._report
                )
        for number in orders.cancelled:
            if doomed := self.jobs.get(number):
                doomed.cancelled = True
                if doomed.running is not None:
                    doomed.running.cancel()
        for number in orders.succeeded:
            self.scopes.pop(number).end()
        for number in orders.aborted:
            scope = self.scopes.pop(number)
            scope.abort()
            self._report(scope)
        for missed in orders.missed:
            catch_up(self.owner, missed)
        self.queue.extend(jobs)
        self._wake_lanes()
        if self.timer is None:
            self._watch_queue()

    def _report(self, scope: Scope) -> None:
        self.tallies.append(take_tally(scope))
        self.has_answers.set()

    def _wake_lanes(self) -> None:
        for _ in range(min(len(self.queue), self.concurrency)):
            if self.idle:
                self.idle.pop().set_result(None)
            elif len(self.lanes) < self.concurrency:
                self.lanes.append(self.loop.create_task(self._lane(), name="Pool: lane"))

    def _watch_queue(self) -> None:
        self.timer = None
        with suppress(IndexError):
            if len(self.jobs) > self.concurrency and not (last := self.queue[-1]).run:
                self.timer = self.loop.call_later(PATIENCE, self._hand_back_unless_begun, last)

    def _hand_back_unless_begun(self, last: Job) -> None:
        """Tasks that were thought quick are not, and another worker may be free for them."""
        if not last.began:
            pinned = []
            with suppress(IndexError):
                while job := self.queue.pop():
                    if job.run:
                        pinned.append(job)
                    else:
                        self._answer(job, NOT_RUN, None)
            self.queue.extend(reversed(pinned))
        self._watch_queue()

    async def _lane(self) -> None:
        thread, context = LastingThread(), contextvars.copy_context()
        job = None
        try:
            while not self.stopping:
                job = job or self._next_job()
                if job is None:
                    self.idle.append(self.loop.create_future())
                    await self.idle[-1]
                elif job.is_async:
                    job = await self._supervise(job)
                else:
                    job = await self.loop.run_in_executor(thread, context.run, self._run_plain, job)
        finally:
            thread.retire()

    def _next_job(self) -> Job | None:
        while True:
            try:
                job = self.queue.popleft()
            except IndexError:
                return None
            job.began = perf_counter_ns()
            if not job.cancelled:
                return job
            self._answer(job, NOT_RUN, None)

    def _run_plain(self, job: Job | None) -> Job | None:
        """In a lane's thread: run jobs until there is none, or one that needs the loop."""
        while job is not None and not job.is_async:
            job.began = perf_counter_ns()
            current_scope.set(job.scope)
            try:
                function, args, keywords = self._load(job)
                value = function(*args, **keywords)
            except BaseException as error:
                self._answer(job, RAISED, _described(error))
            else:
                if isinstance(value, CoroutineType):
                    job.coroutine, job.is_async = value, True
                    break
                self._answer_with(job, value)
            job = self._next_job()
        return job

    async def _supervise(self, job: Job) -> Job | None:
        # In a task of its own, a job can be cancelled without its lane.
        running = job.running = self.loop.create_task(self._run_alike(job), name="Pool: task")
        if job.cancelled:
            running.cancel()
        try:
            return await running
        except asyncio.CancelledError:
            if job.running is not None:  # before its first step; later it answers for itself
                if job.coroutine is not None:
                    job.coroutine.close()
                self._answer(job, NOT_RUN, None)
            return None

    async def _run_alike(self, first: Job) -> Job | None:
        """Run ``first`` and, for a while, the jobs of the same map behind it. Return the next."""
        running, deadline = first.running, perf_counter_ns() + LINGER
        assert running is not None
        job: Job | None = first
        current_scope.set(None)
        variables = contextvars.copy_context()
        while job is not None:
            job.running = running
            await self._run_async(job)
            job.running = None
            if running.cancelling() or perf_counter_ns() > deadline:
                return None
            if contextvars.copy_context() != variables:
                return None  # the next job must not see what this one has set
            job = self._next_job()
            if job and not (job.is_async and job.packed_function is first.packed_function):
                break
        return job

    async def _run_async(self, job: Job) -> None:
        current_scope.set(job.scope)
        try:
            if job.coroutine is None:
                function, args, keywords = self._load(job)
                job.coroutine = function(*args, **keywords)
            value = await job.coroutine
        except BaseException as error:
            self._answer(job, RAISED, _described(error))
        else:
            self._answer_with(job, value)

    def _load(self, job: Job) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        try:
            packed, function = self.last_function
            if job.packed_function is None:
                function = self.initializer
            elif job.packed_function is not packed:  # the tasks of a map in one batch share it
                function = unpack(job.packed_function)
                self.last_function = job.packed_function, function
            args, keywords = unpack(job.arguments)
        except Exception as error:
            raise MPIError(f"Pool: a worker can't unpickle the task: {error!r}") from error
        job.function = function
        return function, args, keywords

    def _answer_with(self, job: Job, value: object) -> None:
        if job.cancelled or job.packed_function is None:
            value = None
        try:
            # The next task may change an array that this one returned, before it has been sent.
            packed = detached(pack(value, "the result"))
        except Exception as error:
            error.add_note(f"It is a {type(value).__qualname__}, from {name_of(job.function)}.")
            self._answer(job, RAISED, _described(error))
        else:
            self._answer(job, RETURNED, packed)

    def _answer(self, job: Job, outcome: int, value: object) -> None:
        """From any thread."""
        self.answers.append((job.number, outcome, value, (perf_counter_ns() - job.began) // 1000))
        if not (self.wake_due or self.stopping):
            self.wake_due = True
            self.loop.call_soon_threadsafe(self.has_answers.set)

    async def _speak(self) -> None:
        with suppress(MPIError):  # `serve` hears of it too
            while True:
                await self.has_answers.wait()
                # A job that takes a turn of the loop would otherwise get a message to itself.
                deadline = perf_counter_ns() + LINGER
                while self.queue and perf_counter_ns() < deadline:
                    await asyncio.sleep(0)
                self.has_answers.clear()
                self.wake_due = False
                if self.answers or self.tallies:
                    await self.comm.send(self._take_answers(), MANAGER, ANSWERS)

    def _take_answers(self) -> Answers:
        answers = [self.answers.popleft() for _ in range(len(self.answers))]
        for answer in answers:
            del self.jobs[answer[0]]
        tallies, self.tallies = self.tallies, []
        return Answers(answers, tallies)


def _described(error: BaseException) -> tuple[Packed | None, str, str]:
    frames = error.__traceback__ and error.__traceback__.tb_next  # without the worker's own
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    summary = traceback.format_exception_only(error)[0].strip()
    try:
        return detached(pack(error, "the exception")), summary, text
    except Exception:
        return None, summary, text
