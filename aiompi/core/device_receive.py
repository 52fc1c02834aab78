"""`DeviceReceive`: brings a matched message into device memory. It is loaded on first use."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.core.device_task import DeviceTask
from aiompi.core.message import IncomingMessage, Receiver
from aiompi.core.wire import EAGER, NOT_NEEDED
from aiompi.datatypes.cuda.buffer import Steps
from aiompi.serialization.framing import PartCollector


class DeviceReceive(Receiver):
    """It is the message's ``receiver`` in place of ``receive``, until the GPU has the payload.

    A kernel may still be using the buffer. So a long payload stays at its sender until the
    buffer's producer is done, and a short one waits in private memory.
    """

    def __init__(self, receive: Receiver, message: IncomingMessage, buffer: Any) -> None:
        self.setup(receive.engine, "GPU receive", receive.rank, message.source, message.tag)
        self.receive, self.message, self.buffer = receive, message, buffer
        self.task: DeviceTask | None = None
        buffer.arrange(message.element, message.layout, message.detail)
        message.receiver = self
        if message.target is None and message.kind == EAGER:
            message.pull(None)
        self.message.answer(NOT_NEEDED)
        self.message.refund()
        self._run(buffer.readiness(), self._pull)

    def describe(self) -> str:
        return self.receive.describe()

    def describe_wait(self) -> str:
        return f"{self.describe()}, waiting for the GPU" if self.task else self.describe()

    def _run(self, steps: Steps, callback: Callable[[], None]) -> None:
        task = self.task = DeviceTask(self, steps, [self.buffer])
        task.then(partial(self._on_task, task, callback))

    def _on_task(self, task: Any, callback: Callable[[], None]) -> None:
        self.task = None
        if self.cancelled:
            self.finish(None)
            self.receive.finish(None)
        elif self.message.receiver is not self:  # the message is being put back, or was abandoned
            self.finish(None)
        elif task.error is not None:
            self.message.drop()
            self.message.receiver = None
            self.finish(None)
            self.receive.finish(task.error)
        else:
            callback()

    def _pull(self) -> None:
        if self.message.target is None and self.message.loss is None:
            self.message.pull(self.buffer)
        self.advance()

    def advance(self) -> None:
        message = self.message
        if self.task is not None:
            if message.loss is not None:
                self.task.cancel()
        elif message.loss is not None or (message.whole and message.borrowed):
            self._run(self.buffer.drain(), self._end)
        elif message.whole:
            payload: Any = message.target
            if isinstance(payload, PartCollector):  # a cancelled `recv` had begun to take it
                payload = payload.joined()
            self._run(self.buffer.store(payload, message.size), self._end)

    def _end(self) -> None:
        self.message.receiver = self.receive
        self.finish(None)
        if self.message.loss is None:
            self.receive.finish(None)
        else:
            self.receive.advance()

    def release(self) -> None:
        """``receive`` is cancelled, and its message needs nothing that is in the buffer."""
        if self.task is None:
            self._on_task(None, self._end)
        else:
            self.task.cancel()
