"""`OpQueue`, which runs generators in order on the progress engine, and `RmaOp`.

Work that takes several polls is written as a generator of *steps*. It yields an operation to wait
for it, `WORKED` after a slice of long work, and `IDLE` to be resumed in the next poll.
"""

from collections import deque
from collections.abc import Callable, Generator

from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, WORKED, ProgressEngine
from aiompi.errors import MPIError

Steps = Generator[Operation | int, None, None]
STEPS_PER_POLL = 64


class OpQueue:
    """Runs generators one after the other. One starts at once if the queue is empty."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.engine = engine
        self.generators: deque[Steps] = deque()
        self.awaited: Operation | None = None
        self.scheduled = False

    def add(self, steps: Steps) -> None:
        """Run ``steps`` after those before it."""
        self.generators.append(steps)
        if len(self.generators) == 1 and not self.scheduled and self.run() != FINISHED_JOB:
            self.engine.add_job(self.run)

    def resume(self) -> None:
        """Continue in the next poll, even if the operation that is awaited is not done."""
        if self.awaited is not None:
            self.awaited.unwatch(self.resume)
            self.awaited = None
            self.scheduled = True
            self.engine.add_job(self.run)

    def run(self) -> int:
        """A job: take the next steps."""
        self.scheduled = True
        for _ in range(STEPS_PER_POLL):
            step = next(self.generators[0], None)
            if step is None:
                self.generators.popleft()
                if not self.generators:
                    break
            elif isinstance(step, int):
                return step
            elif self._must_wait(step):
                break
        else:
            return WORKED
        self.scheduled = False
        return FINISHED_JOB

    def _must_wait(self, operation: Operation) -> bool:
        if not operation.done:
            self.awaited = operation
            operation.watch(self.resume)
        return not operation.done


class RmaOp(Operation):
    """One call's work on one target. It is done when its steps and its children are done.

    A failure or a cancellation stops it between two steps.
    """

    def __init__(self, op_queue: OpQueue, name: str, rank: int, target: int) -> None:
        self.op_queue = op_queue
        self.setup(self.op_queue.engine, name, rank, target, 0)
        self.children: dict[Operation, None] = {}
        self.failure: BaseException | None = None
        self.begun = self.issued = self.stopped = False
        self.reported = False
        """Whether the program has been given its outcome."""
        self.request: Callable[[], object] | None = None
        """A weak reference to its request, if it has one."""
        self.requested = False
        """Whether it has sent the target a change, which a cancellation cannot undo."""

    def arguments(self) -> str:
        return f"rank={self.peer_rank}"

    def describe_wait(self) -> str:
        reasons = [child.reason() for child in self.children if isinstance(child, RmaWait)]
        return "; ".join([self.describe(), *filter(None, reasons)])

    def start(self, steps: Steps) -> None:
        """Run ``steps`` in its turn. Most need no wait, and so never enter the queue."""
        in_turn = not self.op_queue.generators
        first = self._next_step(steps) if in_turn else None
        if not in_turn or first is not None:
            self.op_queue.add(self._execute(steps, first))

    def _execute(self, steps: Steps, first: Operation | int | None) -> Steps:
        step = self._next_step(steps) if first is None else first
        while step is not None:
            if not self.stopped:
                yield step
            step = self._next_step(steps)

    def _next_step(self, steps: Steps) -> Operation | int | None:
        if self.stopped:
            steps.close()
        else:
            self.begun = True
            try:
                step = next(steps, None)
                if step is not None:
                    return step
            except MPIError as error:
                self.stop(error)
        self.issued = True
        self._settle()
        return None

    def add_child(self, child: Operation | None) -> None:
        """Wait for ``child`` too, if there is one, and fail if it does."""
        if child is None:
            return
        child.parent = self
        self.children[child] = None
        if child.done:
            self.child_finished(child)
        elif self.stopped:
            child.cancel()

    def child_finished(self, child: Operation) -> None:
        self.children.pop(child, None)
        child.parent = None
        child.consume()
        if child.error is not None:
            self.stop(child.error)
        self._settle()

    def stop(self, error: BaseException | None) -> None:
        """Take no further step, and finish once the children no longer use the buffers."""
        if self.stopped:
            return
        self.stopped, self.failure = True, error
        if self.begun and not self.issued:
            self.op_queue.resume()
        for child in list(self.children):
            child.cancel()
        self._settle()

    def _settle(self) -> None:
        if (self.issued or self.stopped) and not self.children and not self.done:
            self.finish(self.failure)

    def release(self) -> None:
        self.stop(None)

    def withdraw(self) -> None:
        if not self.begun:
            self.cancel()

    def abandon(self, error: BaseException) -> None:
        children, self.children = self.children, {}
        for child in children:
            child.parent = None  # a send that has started is still flushed
        self.stop(error)
        Operation.abandon(self, error)

    def consume(self) -> None:
        self.reported = True

    def needs_flush_to_report(self) -> bool:
        """Whether its request was dropped, so that only a flush can report its outcome."""
        return not self.reported and self.request is not None and self.request() is None


class RmaWait(Operation):
    """A child of an `RmaOp` that is not a send or a receive."""

    def reason(self) -> str:
        """What it is waiting for, for a stall report."""
        return ""
