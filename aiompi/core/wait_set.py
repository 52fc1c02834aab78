"""`WaitSet`: a wait for some of many operations."""

from aiompi.core.operation import Operation
from aiompi.errors import MessageError


class WaitSet(Operation):
    """Done when ``needed`` of the operations are done. Cancelling it cancels none of them.

    With ``ends_on_loss`` it is also done as soon as one of them has lost its peer.
    """

    def __init__(self, operations: list[Operation], needed: int, ends_on_loss: bool = True) -> None:
        first = operations[0]
        Operation.__init__(self, first.engine, "Wait", first.rank, first.peer_rank, first.tag)
        self.needed = needed
        self.ends_on_loss = ends_on_loss
        self.operations: list[Operation] = []
        self._watch_all(operations)

    def _watch_all(self, operations: list[Operation]) -> None:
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
        if not self.done and (self.needed == 0 or (lost and self.ends_on_loss)):
            self._end()

    def release(self) -> None:
        self._end()

    def _end(self) -> None:
        for operation in self.operations:
            if operation.watcher is not None:
                operation.unwatch(self)
        self.operations = []
        self.finish(None)
