"""`Lane`: all that one origin does to one target, in order, on whichever path reaches it.

The direct path works on a mapping of the target's window. The native one lets a transport read,
write and update it. Whatever neither can do goes as requests, which the target's engine serves.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiompi.core.operation import Operation
from aiompi.core.progress import WORKED
from aiompi.core.receive import Receive
from aiompi.datatypes.buffers import NOTHING, Buffer, over
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import fence
from aiompi.rma import protocol
from aiompi.rma.accesses import Access
from aiompi.rma.errands import Errand, Line, Pending, Steps
from aiompi.rma.exchange import message_of, named, new_span
from aiompi.rma.locks import Turnstile
from aiompi.rma.serving import Server, update_guarded
from aiompi.rma.shortcuts import Target
from aiompi.rma.updates import COMPARE, UPDATE_LIMIT
from aiompi.transports.remote import Done, RemoteRegion
from aiompi.transports.table import Transport

CHUNKS_IN_FLIGHT = 4
OPERATIONS_IN_FLIGHT = 4
"""So many may be incomplete without a wait, however large they are."""
OPERATION_OVERHEAD = 4096
"""The bytes that an incomplete operation holds beyond its buffers."""
Plan = Callable[[Errand], Steps]


class Acquisition(Pending):
    """A place in the queue of a lock that we reach directly."""

    turnstile: Turnstile

    def conclude(self, error: BaseException | None, gone: int) -> None:
        """The lock is ours, or never will be."""
        if not self.done:
            call = f"{self.name}(rank={self.peer_rank}) on rank {self.rank}"
            self.finish(error and named(call, error))

    def reason(self) -> str:
        holders = ", ".join(map(str, self.turnstile.holders()))
        return holders and f"rank {holders} holds the lock"


class Flight(Pending):
    """A native transfer. It can't be called back, so a cancellation waits for it."""

    lane: "Lane"
    afterwards: Callable[[], object] | None = None
    complaint = ""

    def release(self) -> None:
        if self.complaint:
            self.finish(None)

    def conclude(self, failure: str | None) -> None:
        """The transport's `Done`."""
        self.lane.server.flights -= 1
        if self.done:
            return
        if failure is None or self.cancelled:
            if self.afterwards is not None and not self.cancelled:
                self.afterwards()
            self.finish(None)
            return
        # The likeliest cause is the target's death, and a request finds that out.
        self.complaint = f"{self.describe()}: the transfer failed: {failure}"
        reply = self.lane.ask(self, protocol.FLUSH)
        reply.parent = self
        if reply.done:
            self.child_finished(reply)

    def child_finished(self, child: Operation) -> None:
        if not self.done:
            self.finish(child.error or MPIError(self.complaint))


class Lane(Target):
    """``lock`` is None, or whether the lock that we hold or await was really asked for."""

    def __init__(self, server: Server, rank: int, size: int, unit: int, dynamic: bool) -> None:
        super().__init__(server.context.rank_map.peer(rank), size, unit)
        self.server = server
        self.context = server.context
        self.rank = rank
        self.dynamic = dynamic
        self.line = Line(self.context.engine)
        self.active: OrderedDict[Errand, Pending | None] = OrderedDict()
        """Oldest first, each with what it waits on until it is the oldest."""
        self.backlog: OrderedDict[Errand, int] = OrderedDict()
        """The incomplete operations that no later one has waited for, with the bytes they hold."""
        self.backlog_bytes = 0
        self.advancing = False
        self.failed: list[Errand] = []
        self.unconfirmed = False
        """Whether a request without an answer has been sent since the last FLUSH or UNLOCK."""
        self.unanswered = 0
        """How many changes were cancelled, so that no answer tells when they have been made."""
        self.description = b""
        self.reached: tuple[Any, RemoteRegion | None] = None, None
        """The region, and the connection for which it was asked."""
        self.native_atomics = False
        self.lock: bool | None = None
        self.turns: asyncio.Lock | None = None
        self.task: asyncio.Task[Any] | None = None

    def start(self, name: str, plan: Plan) -> Errand:
        """Run ``plan`` after all that was started before."""
        errand = Errand(self.line, name, self.context.rank, self.rank)
        self.active[errand] = None
        self.quiet = False
        errand.watch(partial(self._retire, errand))
        self.line.add(errand.run(plan))
        return errand

    def add_to_backlog(self, errand: Errand, nbytes: int, limit: int) -> list[Operation]:
        """Count a new operation. Past ``limit``, give the older ones that its caller waits for."""
        oldest: list[Operation] = []
        if not errand.done:
            self.backlog[errand] = nbytes + OPERATION_OVERHEAD
            self.backlog_bytes += nbytes + OPERATION_OVERHEAD
        if self.backlog_bytes > limit:  # down to half, so that one wait serves many calls
            while self.backlog_bytes > limit // 2 and len(self.backlog) > OPERATIONS_IN_FLIGHT:
                older, held = self.backlog.popitem(last=False)
                self.backlog_bytes -= held
                oldest.append(older)
        return oldest

    def _note_failure(self, errand: Errand) -> None:
        """Keep it for the next flush, unless that is sure to raise an earlier error."""
        while self.failed and self.failed[-1].reported:
            self.failed.pop()
        if not (self.failed and self.failed[0].is_left_to_flush()):
            self.failed.append(errand)

    def _retire(self, errand: Errand) -> None:
        del self.active[errand]
        self.backlog_bytes -= self.backlog.pop(errand, 0)
        if errand.error is not None:
            self._note_failure(errand)
        if errand.cancelled and errand.requested:
            self.unconfirmed = True
            self.unanswered += 1
        self.quiet = not (self.active or self.failed)
        if not self.advancing:  # a loop, since a recursion would be as deep as there are flushes
            self.advancing = True
            while (turn := next(iter(self.active.values()), None)) and not turn.done:
                turn.finish(None)
            self.advancing = False

    def _turn_of(self, errand: Errand) -> Operation:
        """A child of ``errand`` that is done once all that was started before it is."""
        turn = Pending(errand.engine, errand.name, errand.rank, self.rank, 0)
        if next(iter(self.active)) is errand:
            turn.finish(None)
        else:
            self.active[errand] = turn
        return errand.adopt(turn)

    def take_error(self) -> BaseException | None:
        """The first error that the program has not been given. The others go with it."""
        failed, self.failed = self.failed, []
        self.quiet = not self.active
        return next((each.error for each in failed if not each.reported), None)

    def check_present(self, name: str) -> None:
        """Raise if the target is gone."""
        if self.peer.gone_error is not None:
            raise self.peer.gone_error(Errand(self.line, name, self.context.rank, self.rank))

    def ask(
        self, caller: Operation, tag: int, count: int = 0, result: Buffer | None = NOTHING
    ) -> Receive:
        """Send a request without data, and give the receive for its answer."""
        tag, reply = self.server.prepare(caller.name, self.rank, tag, result)
        self.server.tell(caller.name, self.rank, tag, 0, count)
        return reply

    def acquire(self, exclusive: bool, errand: Errand) -> Steps:
        """The plan of a lock."""
        if self.memory is None:
            errand.adopt(self.ask(errand, protocol.LOCK, exclusive))
        else:
            waiting = Acquisition(errand.engine, errand.name, errand.rank, self.rank, 0)
            waiting.turnstile = self.server.turnstiles[self.rank]
            waiting.turnstile.request(errand.rank, exclusive, waiting.conclude)
            errand.adopt(waiting)
        yield from ()

    def flush(self, remote: bool, errand: Errand) -> Steps:
        """The plan of a flush, which holds up nothing that follows."""
        if remote and self.unconfirmed:
            self.unconfirmed = False
            errand.adopt(self.ask(errand, protocol.FLUSH))
        if not errand.stopped and not (turn := self._turn_of(errand)).done and remote:
            turn.watch(partial(self._flush_again, errand, self.unanswered))
        yield from ()

    def _flush_again(self, errand: Errand, unanswered: int) -> None:
        if self.unanswered != unanswered and not errand.stopped:
            errand.adopt(self.ask(errand, protocol.FLUSH))

    def unlock(self, asked: bool, errand: Errand) -> Steps:
        """The plan of an unlock. Requests keep their order, so one also does for the flush."""
        yield self._turn_of(errand)
        fence()
        if not asked:
            yield from self.flush(True, errand)
        elif self.memory is None:
            self.unconfirmed = False
            errand.adopt(self.ask(errand, protocol.UNLOCK))
        elif self.rank in self.server.turnstiles:
            self.server.turnstiles[self.rank].release(errand.rank)

    def complete(self, errand: Errand) -> Steps:
        """The plan of the end of an epoch that `Start` began."""
        yield self._turn_of(errand)
        fence()
        notice = self.server.tell(errand.name, self.rank, protocol.COMPLETE)
        errand.adopt(notice)
        if not errand.stopped:
            yield from self.flush(True, errand)

    def move(self, access: Access, offset: int, errand: Errand) -> Steps:
        """The plan of an operation."""
        if self.memory is not None:
            yield from self._move_directly(
                access, over(self.memory, offset, access.place.pattern, 0)
            )
            return
        pattern = access.place.pattern
        if pattern.solid and (self.native_atomics or access.update is None):
            yield from self._reach(errand)
            if self.reached[1] is not None:
                yield from self._move_natively(errand, access, offset + pattern.low)
                return
        yield from self._move_by_requests(errand, access, offset)

    def _chunks(self, access: Access, most: int) -> Iterator[tuple[int, int]]:
        """Positions and lengths that split no element."""
        signature = access.place.datatype._map().signature
        unit = 1 if access.update is None else max(access.update.unit, signature.size, 1)
        step = min(max(1, most // unit) * unit, UPDATE_LIMIT)
        return ((at, min(step, access.size - at)) for at in range(0, access.size, step))

    def _operand(self, access: Access, at: int, nbytes: int) -> Buffer:
        if access.source is None:
            return NOTHING
        if access.update is not None and access.update.action == COMPARE:
            return access.source
        return access.source.window(at, nbytes, 0)

    def _move_directly(self, access: Access, place: Buffer) -> Steps:
        source, result, update = access.source, access.result, access.update
        assert self.control is not None
        for at, nbytes in self._chunks(access, self.context.slice_size):
            if at:
                yield WORKED
            if update is not None:
                operand = self._operand(access, at, nbytes)
                packed = operand.piece(0, operand.size)
                old = None if result is None else new_span(nbytes)
                yield from self.server.claim(self.control)
                update_guarded(self.control, update, place.window(at, nbytes, 0), packed, old)
                if result is not None and old is not None:
                    result.write(at, old, 0, nbytes)
            elif source is not None:
                source.read_into(at, place, at, nbytes)
            elif result is not None:
                place.read_into(at, result, at, nbytes)
        self.count(0 if source is None else source.size, 0 if result is None else result.size)

    def _move_by_requests(self, errand: Errand, access: Access, offset: int) -> Steps:
        server, name, update, place = self.server, errand.name, access.update, access.place
        if update is None:
            tag = protocol.PUT if access.writes() else protocol.GET
            chunks = iter([(0, access.size)])  # the core moves a message in slices
        else:
            tag = protocol.UPDATE if access.result is None else protocol.FETCH
            tag |= update.code << protocol.CODE_SHIFT
            chunks = self._chunks(access, self.context.slice_size)
        errand.requested = access.writes()
        # A layout has its whole range checked before the first chunk changes anything.
        checked = not self.dynamic or update is None or access.size <= self.context.slice_size
        if place.pattern.solid and checked:
            offset += place.pattern.low
        else:
            self._send_layout(name, access, offset)
            tag, offset = tag | protocol.LAID, 0
        flying: deque[Operation] = deque()
        for at, nbytes in chunks:
            if at:
                yield flying.popleft() if len(flying) == CHUNKS_IN_FLIGHT else WORKED
            reply, whole_tag = None, tag
            # Only its owner knows the bounds of a dynamic window.
            if access.result is not None or self.dynamic:
                result = NOTHING if access.result is None else access.result.window(at, nbytes, 0)
                whole_tag, reply = server.prepare(name, self.rank, tag, result)
            self.unconfirmed = self.unconfirmed or reply is None
            data = self._operand(access, at, nbytes)
            send = errand.adopt(server.tell(name, self.rank, whole_tag, offset + at, nbytes, data))
            flying.append(send if reply is None else errand.adopt(reply))

    def _send_layout(self, name: str, access: Access, offset: int) -> None:
        """No errand adopts this message: both sides must agree on the last description."""
        description = access.place.datatype._describe()
        news = NOTHING if description == self.description else message_of(Span(description))
        self.description = description
        self.server.tell(name, self.rank, protocol.LAYOUT, offset, access.place.items, news)

    def _reach(self, errand: Errand) -> Steps:
        """Find out, once for each connection, whether the transport reaches the window."""
        peer = self.peer
        if self.dynamic or not self.server.is_present(self.rank) or not peer.routed:
            return
        if type(peer.transport).reach is Transport.reach:
            return
        if peer.vc is not None and self.reached[0] is peer.vc:
            return
        self.reached, restarts = (None, None), peer.restarts
        reply = self.ask(errand, protocol.REACH, 0, None)
        keys: list[bytes] = []
        reply.watch(lambda: keys.append(_payload_of(reply)))
        yield errand.adopt(reply)
        if peer.restarts != restarts:  # the key may be from before that checkpoint
            yield from self._reach(errand)
        elif peer.vc is not None and keys:
            self.reached = peer.vc, peer.transport.reach(peer.vc, keys[0]) if keys[0] else None
            self.counters = peer.counters[2]
            if keys[0] and self.reached[1] is None and self.native_atomics:
                self.reached = None, None
                raise MPIError(
                    f"{errand.describe()}: the window has native atomics, but this rank's "
                    "connection can't make them",
                    ErrorClass.UNSUPPORTED_OPERATION,
                )

    def _outwait_checkpoint(self, errand: Errand) -> Steps:
        """A checkpoint keeps requests for later, but would break a native transfer."""
        while not self.context.peer_table.may_connect:
            yield errand.adopt(self.ask(errand, protocol.REACH, 0, None))
            yield from self._reach(errand)

    def _move_natively(self, errand: Errand, access: Access, offset: int) -> Steps:
        source, result, update = access.source, access.result, access.update
        flat = all(each is None or each.nbytes == each.size for each in (source, result))
        most = self.context.slice_size * (8 if flat else 1)
        if update is not None:
            element = access.place.datatype._dtype
            most = self.peer.transport.atomic_limit(element.name, update.name) * element.itemsize
        flying: deque[Operation] = deque()
        for at, nbytes in self._chunks(access, most):
            if at:
                yield flying.popleft() if len(flying) == CHUNKS_IN_FLIGHT else WORKED
            yield from self._outwait_checkpoint(errand)
            if (region := self.reached[1]) is None:
                raise MPIError(f"{errand.describe()}: the target's memory is no longer in reach")
            flight = Flight(errand.engine, errand.name, errand.rank, self.rank, 0)
            flight.lane = self
            self.server.flights += 1
            flying.append(errand.adopt(flight))
            operand = self._operand(access, at, nbytes)
            packed, landing = operand.piece(0, operand.size), None
            if result is not None and result.nbytes == result.size:
                landing = result.piece(at, nbytes)
            elif result is not None:
                landing = new_span(nbytes)
                flight.afterwards = partial(result.write, at, landing, 0, nbytes)
            _launch(region, access, offset + at, packed, landing, flight.conclude)
            if update is not None:
                yield flight  # native transfers have no order of their own
        self.count(0 if source is None else source.size, 0 if result is None else result.size)


def _payload_of(reply: Receive) -> bytes:
    if reply.error is not None or reply.cancelled:
        return b""
    return reply.payload().read(0, reply.payload().nbytes)


def _launch(
    region: RemoteRegion, access: Access, offset: int, data: Span, result: Span | None, done: Done
) -> None:
    update, size = access.update, access.size
    if update is not None:
        compare = None
        if update.action == COMPARE:
            data, compare = Span(data.read(0, size)), Span(data.read(size, size))
        region.update(offset, update.element, update.name, data, compare, result, done)
    elif result is None:
        region.write(offset, data, done)
    else:
        region.read(offset, result, done)
