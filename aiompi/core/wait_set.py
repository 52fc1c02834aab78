"""`WaitSet`: a wait for some of many operations."""

from aiompi.core.operation import Operation
from aiompi.errors import MessageError


class WaitSet(Operation):
    """Done when ``needed`` of the operations are, or if ``impatient`` when one has lost its peer.

    Cancelling it cancels none of them.
    """

    def __init__(self, operations: list[Operation], needed: int, impatient: bool = True) -> None:
        first = operations[0]
        Operation.__init__(self, first.engine, "Wait", first.rank, first.peer_rank, first.tag)
        self.needed = needed
        self.impatient = impatient
        self.operations: list[Operation] = []
        self._enlist(operations)

    def _enlist(self, operations: list[Operation]) -> None:
        for operation in operations:
            if operation.done:
                self.child_finished(operation)
        for operation in operations:
            if not (self.done or operation.done):
                self.operations.append(operation)
                operation.watch(self)

    def child_finished(self, child: Operation) -> None:
        self.needed -= 1
        lost = child.error is not None and not isinstance(child.error, MessageError)
        if not self.done and (self.needed == 0 or (lost and self.impatient)):
            self._open()

    def release(self) -> None:
        self._open()

    def _open(self) -> None:
        for operation in self.operations:
            if operation.watcher is not None:
                operation.unwatch(self)
        self.operations = []
        self.finish(None)
