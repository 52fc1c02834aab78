"""A library's own operation as a `Request`: from a generator, or as MPI's generalized request."""

import asyncio
import logging
from collections.abc import Callable, Generator
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from aiompi._util.introspection import entry_point, make_entry_points
from aiompi.comm.base import CommBase
from aiompi.comm.communicator import COMM_SELF
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, POSTPONED, WORKED
from aiompi.core.requests import Request
from aiompi.core.status import Status
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf import lock

log = logging.getLogger("aiompi")

Steps = Generator["Request | asyncio.Future[Any] | None", None, Any]


class GeneratorOperation(Operation):
    """Steps a generator from the progress engine: as a job, or when ``awaited`` is done."""

    def __init__(self, context: Context, steps: Steps, name: str) -> None:
        super().__init__(context.engine, name, context.rank, ANY_SOURCE, ANY_TAG)
        self.steps = steps
        self.awaited: object = None
        self.is_job = False
        self.outcome: Any = None

    def arguments(self) -> str:
        return "..."

    def must_be_observed(self) -> bool:
        return self.error is None

    def value(self) -> Any:
        return self.outcome

    def release(self) -> None:
        self.step(asyncio.CancelledError())

    def withdraw(self) -> None:
        """Do nothing: a step may already have had an effect that can't be undone."""

    def step(self, error: BaseException | None = None) -> None:
        """Run to the next ``yield``, and arrange for what follows it."""
        self.awaited = None
        try:
            awaited = next(self.steps) if error is None else self.steps.throw(error)
        except StopIteration as stop:
            self.outcome = stop.value
            self.finish(None)
        except asyncio.CancelledError:
            self.cancelled = True
            self.finish(None)
        except Exception as failure:
            self.finish(failure)
        else:
            self._wait_for(awaited)

    def _wait_for(self, awaited: Any) -> None:
        if awaited is not None and not asyncio.isfuture(awaited):
            self.step(ArgumentTypeError(f"{self.name} yielded {awaited!r}; yield None or a future"))
        elif awaited is None or awaited.done():
            self._become_job()
        elif isinstance(awaited, Request) and (operation := awaited._operation) is not None:
            self.awaited = awaited
            # A done callback would need the loop, which a loop on `Test` never lets run.
            operation.watch(lambda: self._on_done(awaited, operation.error is not None))
        else:
            self.awaited = awaited
            awaited.add_done_callback(self._on_done)

    def _on_done(self, awaited: object, failed: bool = False) -> None:
        with lock.held:
            if awaited is self.awaited:
                self.awaited = None
                if failed and lock.mode() != lock.BACKGROUND:
                    self.step()  # the rank may be leaving, and never poll again
                else:
                    self._become_job()

    def _become_job(self) -> None:
        if not self.is_job:
            self.is_job = True
            self.engine.add_job(self._work)

    def _work(self) -> int:
        # Otherwise it runs inside the poll, where its own calls can't step other generators.
        if lock.mode() == lock.BACKGROUND and self.engine.postpone(self._work):
            return POSTPONED
        if not self.done and self.awaited is None:
            self.step()
        self.is_job = not self.done and self.awaited is None
        return WORKED if self.is_job else FINISHED_JOB


@entry_point
def request_from(steps: Steps, comm: CommBase, name: str | None = None) -> Request:
    """Make a `Request` from a generator. See also `Grequest`.

    The generator runs at once up to its first ``yield``, and then as part of the rank's progress,
    so ``Test`` advances it. It can't ``await``. A bare ``yield`` lets other work run, and ``yield
    request`` (or any future) pauses the generator until that is done.

    Args:
        steps: The generator.
        comm: Any communicator of this rank.
        name: The request's name in messages. The default is the generator's name.

    Returns:
        A request whose result or exception is the generator's.

    Raises:
        TypeError: ``steps`` is not a generator, or ``comm`` is not a communicator.

    If cancelled, the request raises ``CancelledError`` at the ``yield``, and what was yielded keeps
    running. A generator that catches the error goes on, and the request is cancelled when it ends.
    """
    if not isinstance(comm, CommBase):
        raise ArgumentTypeError(f"request_from: comm is {comm!r}; give a Comm")
    if not isinstance(steps, Generator):
        raise ArgumentTypeError(f"request_from: steps is {steps!r}; give a generator")
    operation = GeneratorOperation(
        comm._live(), steps, name or str(getattr(steps, "__name__", "steps"))
    )
    request = Request(operation)
    operation.step()
    return request


Callback = Callable[..., object] | None


class GeneralizedOperation(Operation):
    """Done when the program says so. ``callbacks`` has the program's functions by their names."""

    def __init__(self, context: Context, callbacks: dict[str, Callable[..., object]]) -> None:
        super().__init__(context.engine, "Grequest", context.rank, ANY_SOURCE, ANY_TAG)
        self.callbacks = callbacks
        self.outcome: Any = None
        self.completed = False
        """Whether ``Complete`` was called."""
        self.unwanted = False
        """Whether the program has freed or cancelled the request, or has taken its result."""
        self.reported = Status()

    def arguments(self) -> str:
        return "..."

    def run(self, name: str, *first: Any) -> None:
        """Run a callback, if there is one."""
        callback = self.callbacks.get(name)
        if name == "free_fn":  # it is the last, also if another thread comes while it runs
            self.callbacks = {}
        try:
            if callback is not None:
                lock.call_user_code(callback, *first)
        except MPIError:
            raise
        except Exception as cause:
            raise MPIError(f"{self.describe()}: {name} raised {cause!r}") from cause

    def free_if_due(self) -> None:
        """Run ``free_fn``, once the program has both completed and given up the request."""
        if self.completed and self.unwanted:
            self.run("free_fn")

    def fill(self, status: Status) -> None:
        if not self.unwanted:
            reported = Status()
            self.run("query_fn", reported)
            self.reported = reported
        status.__setstate__(self.reported.__getstate__())
        status.cancelled |= self.cancelled

    def consume(self) -> None:
        if not self.unwanted:
            try:
                try:
                    self.fill(Status())
                finally:
                    self.unwanted = True
                    self.free_if_due()
            except MPIError as error:
                self.error = error

    def failed(self) -> bool:
        if self.done:
            self.consume()
        return self.done and self.error is not None

    def value(self) -> Any:
        return self.outcome

    def withdraw(self) -> None:
        self.run("cancel_fn", self.completed)

    def release(self) -> None:
        self.unwanted = True
        self.finish(None)
        try:
            self.withdraw()
            self.free_if_due()
        except MPIError:
            log.exception("a callback of a cancelled Grequest raised")


class Grequest(Request):
    """MPI's generalized request: a `Request` that the program itself completes.

    ``Grequest()`` is null, and ``Grequest(request)`` is another handle on ``request``.
    """

    __module__ = "aiompi"

    def __init__(self, request: "Grequest | None" = None) -> None:
        if request is not None and (request or isinstance(request, Grequest)):
            if not isinstance(request, Grequest | GeneralizedOperation):
                raise ArgumentTypeError(f"{request!r} is not a Grequest", ErrorClass.REQUEST)
            super().__init__(request)
        else:
            super().__init__()

    @classmethod
    def Start(
        cls,
        query_fn: Callback = None,
        free_fn: Callback = None,
        cancel_fn: Callback = None,
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> "Grequest":
        """Make a request that is pending until `Complete` is called.

        The callbacks are plain functions. If one raises, the call that ran it raises `MPIError`.
        Cancelling a task that awaits the request runs ``cancel_fn``, and ends the request at once.

        Args:
            query_fn: Gets a `Status` to fill, when a complete request is waited for or tested.
            free_fn: Runs once after that, or when both `Free` and `Complete` have been called.
            cancel_fn: Runs in `Cancel`, and gets whether `Complete` has been called. If it cancels
                the work, it must still call `Complete`, and ``query_fn`` must mark the status.
            args: More arguments for each callback.
            kwargs: Keyword arguments for each callback.

        Raises:
            TypeError: A callback is not callable, or is a coroutine function.
        """
        extra, keywords = tuple(args or ()), dict(kwargs or {})

        def call(function: Callable[..., object], *first: Any) -> None:
            function(*first, *extra, **keywords)

        callbacks: dict[str, Callable[..., object]] = {}
        for name, each in ("query_fn", query_fn), ("free_fn", free_fn), ("cancel_fn", cancel_fn):
            if each is not None:
                if not callable(each) or iscoroutinefunction(each):
                    raise ArgumentTypeError(
                        f"Grequest.Start: {name} is {each!r}; give None or a plain function"
                    )
                callbacks[name] = partial(call, each)
        operation: Any = GeneralizedOperation(COMM_SELF._live(), callbacks)
        return cls(operation)

    def Complete(self) -> None:
        """Say that the operation is complete. Any thread may call this.

        Raises:
            ValueError: The request is null, or has been completed already.
        """
        self.complete()

    def complete(self, obj: Any = None) -> None:
        """As `Complete`. ``obj`` is the result that `wait`, `test` and ``await`` give."""
        operation = self._operation
        if not isinstance(operation, GeneralizedOperation) or operation.completed:
            raise ArgumentValueError(
                "Complete: the request is null, or was completed already", ErrorClass.REQUEST
            )
        operation.outcome, operation.completed = obj, True
        operation.free_if_due()
        if not operation.done:
            operation.finish(None)

    def Free(self) -> None:
        """Make the request inactive. ``free_fn`` runs now, or else in `Complete`."""
        operation = self._operation
        super().Free()
        if isinstance(operation, GeneralizedOperation) and not operation.unwanted:
            operation.unwanted = True
            operation.free_if_due()


make_entry_points(Grequest)
