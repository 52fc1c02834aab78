"""`SendrecvOperation`: a send and a receive as one operation."""

from collections.abc import Callable
from typing import Any

from aiompi.core.operation import Operation
from aiompi.core.receive import Receive
from aiompi.core.send import Send
from aiompi.core.status import Status


class SendrecvOperation(Operation):
    """If the send fails, the receive consumes nothing."""

    def __init__(self, send: Send, receive: Receive) -> None:
        super().__init__(send.engine, send.name, send.rank, receive.peer_rank, receive.tag)
        self.send, self.receive = send, receive
        self.copying: Operation | None = None
        """What the receive waits for, if it is to overwrite the send's buffer."""
        send.watch(self._check)
        receive.watch(self._check)

    def arguments(self) -> str:
        return f"{self.send.arguments()}, {self.receive.arguments()}"

    def post(self, post: Callable[[], None]) -> None:
        """Post the receive, unless it is too late for that."""
        if not self.receive.done:
            post()

    def _check(self) -> None:
        if self.send.error is not None:
            self._put_back()
        if self.send.done and self.receive.done and not self.done:
            self.finish(self.send.error or self.receive.error)

    def _put_back(self) -> None:
        if not self.receive.cancelled and self.receive.cancel() and not self.receive.done:
            self.receive.watch(self._check)

    def cancel(self) -> bool:
        if self.done and not self.cancelled and self.receive.recoverable():
            self.done = False
            self.error = None
        return super().cancel()

    def release(self) -> None:
        self.send.cancel()
        self._put_back()
        self._check()

    def withdraw(self) -> None:
        if not (self.send.is_envelope_sent() or self.receive.has_written()):
            super().withdraw()

    def must_be_observed(self) -> bool:
        return self.receive.must_be_observed()

    def consume(self) -> None:
        self.receive.consume()
        self.error = self.error or self.receive.error

    def fill(self, status: Status) -> None:
        self.receive.fill(status)
        status.cancelled = self.cancelled

    def value(self) -> Any:
        return self.receive.value()

    def object_result(self, status: Status | None) -> Any:
        value = self.result(status)
        return None if self.receive.codec is None else value
