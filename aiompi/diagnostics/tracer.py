"""`Tracer`: turns each operation of a rank into a `TraceEvent` as it finishes."""

import time
from collections.abc import Callable
from functools import lru_cache, partial

from aiompi.core.call_site import Site, format_site
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.core.receive import Receive
from aiompi.core.send import PayloadCopy, Send
from aiompi.core.wait_set import WaitSet
from aiompi.core.wire import COLLECTIVE, NOTICE, RMA
from aiompi.diagnostics.callers import running_site
from aiompi.diagnostics.rank_report import ELSEWHERE, in_world
from aiompi.diagnostics.trace_event import TraceEvent


class Tracer:
    """``session`` counts this process's joins, which are the same on every rank."""

    def __init__(self, rank: Rank, session: int, on_span: Callable[[TraceEvent], None]) -> None:
        self.rank = rank
        self.session = session
        self.on_span = on_span

    def begin(self, operation: Operation) -> None:
        """An operation has been set up. Only the fields of `Operation` itself can be read yet."""
        operation.watch(partial(self._end, operation, running_site(), time.monotonic_ns()))

    def _end(self, operation: Operation, site: Site | None, start: int) -> None:
        end = time.monotonic_ns()
        if type(operation) in (Operation, PayloadCopy):
            return  # these only make a task wait
        name, step = operation.name, operation.parent is not None
        facts: dict[str, int | str] = {}
        sent = received = None
        if isinstance(operation, Send):
            if operation.flags & NOTICE:
                return
            if operation.flags & (COLLECTIVE | RMA):
                name, step = f"{name}: send", True
            if operation.left:
                peer: int = getattr(operation.outbox, "process")  # noqa: B009 (it is a Peer)
                facts = {"to": self._name(peer), "bytes": operation.nbytes}
                sent = self._message_id(self.rank.process, peer, operation.token)
        elif isinstance(operation, Receive) and (message := operation.message) is not None:
            peer = getattr(message.inbox, "process")  # noqa: B009
            facts = {"from": self._name(peer), "bytes": message.size}
            if message.flags & (COLLECTIVE | RMA):
                name, step = f"{name}: receive", True
            else:
                facts["tag"] = str(message.tag)  # a viewer's numbers have only 53 bits
            if not message.flags & NOTICE:
                received = self._message_id(peer, self.rank.process, message.token)
        if not step:
            arguments = "" if isinstance(operation, WaitSet) else operation.arguments()
            facts["call"] = f"{name}({arguments})"
            if site is not None:
                facts["line"] = _line(site, site[0].co_filename)
        if operation.cancelled or operation.error is not None:
            facts["outcome"] = "cancelled" if operation.cancelled else repr(operation.error)
        self.on_span(TraceEvent(name, step, start, end, facts, sent, received))

    def _name(self, process: int) -> int | str:
        rank = in_world(self.rank, process)
        return "another job" if rank == ELSEWHERE else rank

    def _message_id(self, sender: int, receiver: int, token: int) -> int:
        # A tuple of ints has the same hash in every process.
        return hash((self.session, sender, receiver, token)) & (1 << 63) - 1


@lru_cache(maxsize=1024)
def _line(site: Site, file: str) -> str:
    """``file`` is part of the key because equal code objects may come from different files."""
    return format_site(site)
