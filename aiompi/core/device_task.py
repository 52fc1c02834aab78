"""Operations that wait for a GPU. This module is loaded on first use.

The driver has no descriptor to sleep on. So a wait is polled: at first in every poll of the engine,
and then by alarms, whose interval grows with the wait. A rank sleeps through a long kernel.
"""

from collections.abc import Callable, Iterable
from itertools import chain, takewhile
from typing import Any

from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, IDLE, WORKED
from aiompi.core.status import Status
from aiompi.datatypes.cuda.buffer import DeviceBuffer, Steps
from aiompi.datatypes.device import sleeping_tasks
from aiompi.errors import MPIError

SPIN_TIME = 1e-3
"""Longer than the copies of all pinned chunks take. A loop's timers are no more exact than this."""
INTERVAL_SHARE, LONGEST_INTERVAL = 1 / 8, 0.01


class DeviceTask(Operation):
    """Runs ``steps`` for ``whole``, at once as far as it can.

    If it is cancelled, it is done when nothing is on its way to the ``written`` buffers any more.
    """

    def __init__(
        self, whole: Operation, steps: Steps, written: Iterable[DeviceBuffer] = ()
    ) -> None:
        super().__init__(whole.engine, "GPU copy", whole.rank, whole.peer_rank, 0)
        self.steps, self.written = steps, written
        self.last_work = self.engine.now()
        if self._step() != FINISHED_JOB:
            self.engine.add_job(self._step)

    def arguments(self) -> str:
        return ""

    def _step(self) -> int:
        if self.done:
            return FINISHED_JOB
        error = None
        try:
            worked = next(self.steps, None)
        except MPIError as failure:
            worked, error = None, failure
        if worked is None:
            self.steps, self.written = iter(()), ()
            self.finish(error)
            return FINISHED_JOB
        if worked:
            self.last_work = self.engine.now()
            return WORKED
        waited = self.engine.now() - self.last_work
        if waited < SPIN_TIME and self.engine.clock is None:
            return IDLE
        interval = min(max(waited, SPIN_TIME) * INTERVAL_SHARE, LONGEST_INTERVAL)
        sleeping_tasks.add(self)
        self.engine.call_later(interval, self._on_alarm)
        return FINISHED_JOB

    def _on_alarm(self) -> None:
        if self._step() != FINISHED_JOB:
            self.engine.add_job(self._step)

    def release(self) -> None:
        self.steps = chain.from_iterable(buffer.drain() for buffer in self.written)
        self._on_alarm()

    def then(self, callback: Callable[[], Any]) -> None:
        """Call back once it is done, which may be now."""
        if self.done:
            callback()
        else:
            self.watch(callback)


def while_true(condition: Callable[[], bool], steps: Steps) -> Steps:
    """``steps``, but no more of them once ``condition`` is false."""
    return takewhile(lambda _: condition(), steps)


def when_readable(send: Any, position: int, job: Callable[[], int]) -> None:
    """Have the engine run ``job`` when the device payload of ``send`` has a piece to give."""
    steps = while_true(send.is_active, send.payload.arrival(position))
    DeviceTask(send, steps).then(lambda: send.engine.add_job(job))


def loading(buffers: Iterable[DeviceBuffer]) -> Steps:
    """Copy each to its mirror."""
    return chain.from_iterable(buffer.load() for buffer in buffers)


def storing(buffers: Iterable[DeviceBuffer]) -> Steps:
    """Copy each from its mirror."""
    return chain.from_iterable(buffer.store(buffer.host, buffer.size) for buffer in buffers)


class StagedOperation(Operation):
    """An operation on mirrors, ``inner``, with the copies from the device and back around it.

    Its outcome is that of ``inner``. As on the host, it can't be cancelled once that has succeeded.
    """

    def __init__(self, owner: Any, inner: Operation) -> None:
        super().__init__(inner.engine, inner.name, inner.rank, inner.peer_rank, inner.tag)
        self.inner = inner
        self.task: DeviceTask | None = None
        self.waits: dict[Operation, None] = owner.waits

    def start(self, load: Steps, begin: Callable[[], None] | None, store: Steps) -> None:
        """Run ``load``, call ``begin``, and run ``store`` if ``inner`` then succeeds."""
        self.store = store
        self._run(load, lambda: self._begin(begin))

    def _run(self, steps: Steps, callback: Callable[[], None]) -> None:
        def on_done() -> None:
            del self.waits[self]
            self.task = None
            if task.error is not None:
                self.abandon(task.error)
            callback()

        self.waits[self] = None
        task = self.task = DeviceTask(self, steps)
        task.then(on_done)

    def _begin(self, begin: Callable[[], None] | None) -> None:
        if begin is not None and not (self.inner.done or self.cancelled):
            begin()
        if self.inner.done:
            self.child_finished(self.inner)
        else:
            self.inner.watch(self)

    def child_finished(self, child: Operation) -> None:
        store, self.store = self.store, iter(())
        if child.cancelled or child.error is not None or self.done:
            self._end()
        else:
            self._run(store, self._end)

    def _end(self) -> None:
        if not self.done:
            self.cancelled = self.inner.cancelled
            self.finish(self.inner.error)

    def cancel(self) -> bool:
        return not self.inner.done and Operation.cancel(self)

    def release(self) -> None:
        self.inner.cancel()
        if self.task is not None:
            self.task.cancel()

    def withdraw(self) -> None:
        """MPI lets no collective or partitioned call be cancelled."""

    def abandon(self, error: BaseException) -> None:
        if self.inner.done:
            Operation.abandon(self, error)
        else:
            self.inner.abandon(error)
        if self.task is not None:
            self.task.cancel()

    def describe(self) -> str:
        return self.inner.describe()

    def describe_wait(self) -> str:
        if self.task is None:
            return self.inner.describe_wait()
        return f"{self.describe()}, waiting for the GPU"

    def must_be_observed(self) -> bool:
        return self.inner.must_be_observed()

    def consume(self) -> None:
        self.inner.consume()

    def fill(self, status: Status) -> None:
        self.inner.fill(status)

    def value(self) -> Any:
        return self.inner.value()

    def object_result(self, status: Status | None) -> Any:
        self.check(status)
