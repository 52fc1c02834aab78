"""`request_from`: a library's own operation as a `Request`, in place of MPI's generalized ones."""

import asyncio
from collections.abc import Generator
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, WORKED
from aiompi.core.requests import Request
from aiompi.errors import ArgumentTypeError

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
        if awaited is self.awaited:
            self.awaited = None
            if failed:
                self.step()  # the rank may be leaving, and never poll again
            else:
                self._become_job()

    def _become_job(self) -> None:
        if not self.is_job:
            self.is_job = True
            self.engine.add_job(self._work)

    def _work(self) -> int:
        if not self.done and self.awaited is None:
            self.step()
        self.is_job = not self.done and self.awaited is None
        return WORKED if self.is_job else FINISHED_JOB


def request_from(steps: Steps, comm: CommBase, name: str | None = None) -> Request:
    """Make a `Request` from a generator. This replaces MPI's generalized requests.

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
