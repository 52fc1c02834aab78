"""Work that takes several polls, written as generators, and the `Line` that runs them in order.

A generator yields an operation to wait for it, `WORKED` after a slice of long work, and `IDLE` to
be asked again in the next poll.
"""

from collections import deque
from collections.abc import Callable, Iterator

from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, WORKED, ProgressEngine
from aiompi.errors import MPIError

Steps = Iterator[Operation | int]
STEPS_PER_POLL = 64


class Line:
    """Runs generators one after the other. Each starts at once if the line is empty."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.engine = engine
        self.queue: deque[Steps] = deque()
        self.awaited: Operation | None = None
        self.scheduled = False

    def add(self, steps: Steps) -> None:
        """Run ``steps`` after those before it."""
        self.queue.append(steps)
        if len(self.queue) == 1 and not self.scheduled and self._run() != FINISHED_JOB:
            self.engine.add_job(self._run)

    def resume(self) -> None:
        """Go on from the next poll, whether or not what the first waits for is done."""
        if self.awaited is not None:
            self.awaited.unwatch(self.resume)
            self.awaited = None
            self.scheduled = True
            self.engine.add_job(self._run)

    def _run(self) -> int:
        self.scheduled = True
        for _ in range(STEPS_PER_POLL):
            step = next(self.queue[0], None)
            if step is None:
                self.queue.popleft()
                if not self.queue:
                    break
            elif isinstance(step, int):
                return step
            elif not step.done:
                self.awaited = step
                step.watch(self.resume)
                break
        else:
            return WORKED
        self.scheduled = False
        return FINISHED_JOB


class Errand(Operation):
    """One call's work at one target. It is done when its steps and its children are.

    A failure or a cancellation stops it between two steps.
    """

    def __init__(self, line: Line, name: str, rank: int, target: int) -> None:
        super().__init__(line.engine, name, rank, target, 0)
        self.line = line
        self.children: dict[Operation, None] = {}
        self.failure: BaseException | None = None
        self.begun = self.issued = self.stopped = False
        self.reported = False
        """Whether the program has been given its outcome."""
        self.request: Callable[[], object] | None = None
        """A weak reference to its request, if it has one."""
        self.requested = False
        """Whether it has asked the target for a change, which a cancellation can't call back."""

    def arguments(self) -> str:
        return f"rank={self.peer_rank}"

    def describe_wait(self) -> str:
        reasons = [child.reason() for child in self.children if isinstance(child, Pending)]
        return "; ".join([self.describe(), *filter(None, reasons)])

    def run(self, plan: Callable[["Errand"], Steps]) -> Steps:
        """The generator for the line."""
        if not self.stopped:
            self.begun = True
            try:
                for step in plan(self):
                    if not self.stopped:
                        yield step
                    if self.stopped:
                        break
            except MPIError as error:
                self.stop(error)
        self.issued = True
        self._settle()

    def adopt(self, child: Operation) -> Operation:
        """Wait for ``child`` too, and fail if it does."""
        child.parent = self
        self.children[child] = None
        if child.done:
            self.child_finished(child)
        elif self.stopped:
            child.cancel()
        return child

    def child_finished(self, child: Operation) -> None:
        self.children.pop(child, None)
        child.parent = None
        child.consume()
        if child.error is not None:
            self.stop(child.error)
        self._settle()

    def stop(self, error: BaseException | None) -> None:
        """Take no further step, and end once the children have let go of the buffers."""
        if self.stopped:
            return
        self.stopped, self.failure = True, error
        if self.begun and not self.issued:
            self.line.resume()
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

    def is_left_to_flush(self) -> bool:
        """Whether its request was dropped, so that only a flush can report its outcome."""
        return not self.reported and self.request is not None and self.request() is None


class Pending(Operation):
    """A child of an errand that is no message."""

    def reason(self) -> str:
        """What holds it up, for a report."""
        return ""
