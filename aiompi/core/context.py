"""`Context`: the state behind one communicator, and the code that starts its sends and receives.

Context ids are 63 bits wide and never reused. Point-to-point traffic uses the id, which is even,
and collectives the odd one after it. An intercommunicator's collectives run in a second context,
two further on, over both of its groups.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

from aiompi._util.arguments import as_int
from aiompi.core.connections import KnownFailures
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, MAX_TAG, PROC_NULL
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import Operation, revoked_error
from aiompi.core.peer import Peer, PeerTable
from aiompi.core.receive import (
    InlineReceive,
    MessageHandler,
    PostedReceive,
    Receive,
    ReceiveQueues,
    public_receive,
)
from aiompi.core.scopes import current_scope
from aiompi.core.send import Send, blank_send
from aiompi.core.wire import NOTICE, SYNCHRONOUS
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.decoder import parse_buffer
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MPIError,
    PeerLeftError,
    ProcFailedError,
)
from aiompi.leaf import blocking, ints
from aiompi.serialization.codec import Codec
from aiompi.transports.table import POLL_IN


class ContextOwner(Protocol):
    """What a context needs from the `Rank` that owns it. ``Rank.of(context)`` gives the rest."""

    process: int
    codec: Codec
    peer_table: PeerTable
    failures: KnownFailures

    def peer(self, process: int) -> Peer: ...

    def host_of(self, process: int) -> int: ...

    def add_context(self, context: "Context") -> None: ...

    def checkpoint_error(self, call: str) -> MPIError | None: ...


class RankMap:
    """The members of a communicator, as process ids (see `Rank.peer`), with their peers."""

    def __init__(self, owner: ContextOwner, members: Sequence[int]) -> None:
        self.owner = owner
        self.members = members
        self.size = len(members)
        self.ranks = range(self.size)
        self.peers: list[Peer | None] = [None] * self.size
        self.known_hosts: tuple[int, ...] | None = None

    def hosts(self) -> tuple[int, ...]:
        """Each member's host, as a number."""
        if self.known_hosts is None:
            self.known_hosts = tuple([self.owner.host_of(process) for process in self.members])
        return self.known_hosts

    def peer(self, rank: int) -> Peer:
        """The peer that has ``rank`` here."""
        peer = self.peers[rank]
        return self._look_up(rank) if peer is None else peer

    def _look_up(self, rank: int) -> Peer:
        peer = self.peers[rank] = self.owner.peer(self.members[rank])
        return peer

    def dead_ranks(self) -> list[int]:
        """The members that are known to have died, in the order in which we learned of it."""
        members = self.members
        return [
            members.index(process) for process in self.owner.failures.dead if process in members
        ]

    def note_deaths(self, ranks: Iterable[int], witness: int) -> None:
        """Record the deaths that ``witness`` reports, except its own and ours."""
        ours = self.owner.process
        for rank in ranks:
            if 0 <= rank < self.size and rank != witness and self.members[rank] != ours:
                self.owner.failures.add(self.members[rank])

    def with_deaths(self, error: MPIError) -> MPIError:
        """``error``, or a `ProcFailedError` if a member has died, so that recovery can begin."""
        dead = self.dead_ranks()
        if not dead:
            return error
        return ProcFailedError(f"{error}, after rank {', '.join(map(str, dead))} died", dead)


class Context:
    """The state behind one communicator.

    The ranks in calls refer to ``targets``: the members, or an intercommunicator's remote group.
    """

    def __init__(self, owner: ContextOwner, identifier: int, rank_map: RankMap, rank: int) -> None:
        self.setup(owner, identifier, rank_map, rank, None)

    def setup(
        self,
        owner: ContextOwner,
        identifier: int,
        rank_map: RankMap,
        rank: int,
        own_group: range | None,
    ) -> None:
        """What ``__init__`` does, callable without its overhead."""
        self.owner = owner
        self.peer_table: PeerTable = owner.peer_table
        self.engine = self.peer_table.engine
        self.slice_size = self.peer_table.settings.slice_size
        self.codec: Codec = owner.codec
        self.id = self.origin = identifier
        """``origin`` is the same in all contexts that one call makes, such as a ``Split``."""
        self.rank_map = self.targets = rank_map
        self.rank = rank
        self.size = rank_map.size
        self.between_groups = own_group is not None
        """True in a ``both`` context, which runs an intercommunicator's collectives and no more."""
        table = self.peer_table.queue_table
        self.queues: ReceiveQueues = table.closed if self.between_groups else table.get(identifier)
        self.acknowledged = 0
        self.send_buffer: Any = None
        self.collectives: MessageHandler | None = None
        self.send_flags = SYNCHRONOUS if self.peer_table.settings.strict else 0
        self.both: Context | None = None
        self.own_group = self.other_group = rank_map.ranks if own_group is None else own_group
        """In a ``both`` context, the ranks of the two groups."""
        self.properties: Any = None
        """What the communicator keeps here: its name, attributes, hints and topology."""
        self.handles: Callable[[], Any] | None = None
        """A weak reference to the object that the program's handles on it share."""
        self.on_wait: Callable[[int], None] | None = None
        """With members from other jobs: called with the source of each receive that waits."""
        self.freed = False
        self.revoked = False
        self.restricted = False
        """True if it is revoked or in a checkpoint, so that `start_error` may forbid a start."""
        self.dependents: list[Context] = []
        """The contexts that are revoked with this one."""
        owner.add_context(self)

    def set_remote_group(self, remote: RankMap) -> None:
        """Become an intercommunicator's context. Both groups must have members."""
        ours, theirs = self.rank_map.members, remote.members
        first = ours[0] < theirs[0]
        own_start = 0 if first else len(theirs)
        other_start = len(ours) if first else 0
        rank_map = RankMap(self.owner, [*ours, *theirs] if first else [*theirs, *ours])
        own_group = range(own_start, own_start + len(ours))
        both = Context.__new__(Context)
        both.setup(self.owner, self.id + 2, rank_map, own_start + self.rank, own_group)
        both.other_group = range(other_start, other_start + len(theirs))
        self.targets, self.both = remote, both
        self.add_dependent(both)

    def add_dependent(self, dependent: "Context") -> None:
        """Have a new context be revoked with this one."""
        self.dependents.append(dependent)
        if self.revoked:
            dependent.revoked = dependent.restricted = True

    def start_error(self, operation: Operation) -> BaseException | None:
        """The error if ``operation`` can't start in this ``restricted`` context, else None."""
        if self.revoked:
            return revoked_error(operation)
        error: BaseException | None = self.owner.checkpoint_error(operation.describe())
        return error

    def is_idle(self) -> bool:
        """Whether no receive, probe or collective is pending."""
        if self.queues.posted.count or self.queues.probes.count:
            return False
        return self.collectives is None or self.collectives.is_idle()

    def check_rank(self, name: str, role: str, rank: Any, wildcard: bool) -> int:
        """``rank`` as an int, or an argument error."""
        number = ints.small_int(rank, -1)
        if 0 <= number < self.targets.size:
            return number
        return self._check_unusual_rank(name, role, rank, wildcard)

    def _check_unusual_rank(self, name: str, role: str, rank: Any, wildcard: bool) -> int:
        number = rank if type(rank) is int else self._index(name, role, rank, ErrorClass.RANK)
        if 0 <= number < self.targets.size or number == PROC_NULL:
            return number
        if wildcard and number == ANY_SOURCE:
            return number
        raise ArgumentValueError(
            f"{name} on rank {self.rank}: {role}={number} is no rank of this communicator; give "
            f"0 to {self.targets.size - 1}{', ANY_SOURCE' if wildcard else ''} or PROC_NULL",
            ErrorClass.RANK,
        )

    def check_tag(self, name: str, tag: Any, wildcard: bool) -> int:
        """``tag`` as an int, or an argument error."""
        number = ints.small_int(tag, ANY_TAG - 1)
        if number >= 0 or (wildcard and number == ANY_TAG):
            return number
        return self._check_unusual_tag(name, tag, wildcard)

    def _check_unusual_tag(self, name: str, tag: Any, wildcard: bool) -> int:
        number = tag if type(tag) is int else self._index(name, "tag", tag, ErrorClass.TAG)
        if 0 <= number <= MAX_TAG or (wildcard and number == ANY_TAG):
            return number
        raise ArgumentValueError(
            f"{name} on rank {self.rank}: tag={number} is out of range; give 0 to 2**63 - 1"
            f"{' or ANY_TAG' if wildcard else ''}",
            ErrorClass.TAG,
        )

    def _index(self, name: str, role: str, value: Any, error_class: int) -> Any:
        number = as_int(value)
        if number is None:
            raise ArgumentTypeError(
                f"{name} on rank {self.rank}: {role}={value!r} is not an int", error_class
            )
        return number

    def parse(self, name: str, spec: Any, writable: bool) -> Buffer:
        """The buffer for a buffer spec, or an argument error."""
        if spec is None and blocking.in_call():
            raise ArgumentTypeError(f"{name}: None is not a buffer", ErrorClass.BUFFER)
        buffer = None
        try:
            buffer = parse_buffer(spec, writable)
        finally:  # compiled, an `except` would walk through all the coroutines that await this
            if buffer is None and isinstance(error := sys.exception(), MPIError):
                error.args = (f"{name} on rank {self.rank}: {error}",)
        return buffer

    def encode(self, name: str, value: Any) -> Buffer:
        """The message for an object, or an argument error."""
        try:
            return self.codec.encode(value, name)
        except Exception as cause:
            raise ArgumentTypeError(
                f"{name} on rank {self.rank}: this {type(value).__name__} can't be sent: "
                f"{type(cause).__name__}: {cause}",
                ErrorClass.TYPE,
            ) from cause

    def payload(self, name: str, data: Any, as_object: bool, dest: int) -> Buffer:
        """What to send for an object or a buffer spec, or an argument error."""
        if dest == PROC_NULL:
            return NOTHING
        if not as_object:
            return self.parse(name, data, False)
        return self.codec.pickled(data) if blocking.in_call() else self.encode(name, data)

    def new_send(self, name: str, payload: Buffer, dest: int, tag: int, flags: int) -> Send:
        """Make a send from checked arguments, without starting it."""
        send = blank_send()
        send.setup(self.engine, name, self.rank, dest, tag)
        send.prepare(self.id, payload, flags)
        send.count = self._scope_number()
        return send

    def _scope_number(self) -> int:
        scope = current_scope.get() if self.peer_table.scoped else None
        return 0 if scope is None else scope.number

    def send(self, name: str, payload: Buffer, dest: int, tag: int, flags: int) -> Operation:
        """Start a send. The result is a `Send`, or the rank's ``completed`` if it has left."""
        flags |= self.send_flags
        if self.send_now(payload, dest, tag, flags):
            return self.peer_table.completed
        return self.start_send(self.new_send(name, payload, dest, tag, flags))

    def send_now(self, payload: Buffer, dest: int, tag: int, flags: int) -> bool:
        """Complete a send without an operation. After False, start the same one as a `Send`."""
        if self.restricted or self.engine.tracer is not None:
            return False
        if dest != PROC_NULL:
            queue = self.targets.peer(dest).send_queue
            if queue.lacks_credit_for(payload.size) and self.engine.spin:
                self.engine.poll(POLL_IN)  # a loop of sends never waits, so a CREDIT may be unread
                if self.restricted:
                    return False
            scope = self._scope_number()
            if not queue.send_now(self.id, tag, self.rank, flags, payload, payload.shape, scope):
                return False
        self.engine.started += 1
        return True

    def start_send(self, send: Send) -> Send:
        """Start what `new_send` made."""
        if send.peer_rank == PROC_NULL:
            send.end(None)
        elif not (self.restricted and self._fail_if_forbidden(send)):
            self.targets.peer(send.peer_rank).send_queue.submit(send)
        return send

    def _fail_if_forbidden(self, send: Send) -> bool:
        error = self.start_error(send) if self.revoked or not send.flags & NOTICE else None
        if error is not None:
            send.end(error)
        return error is not None

    def room(self, name: str, spec: Any, as_object: bool, source: int) -> Buffer | None:
        """The buffer to receive into, None for an object, or an argument error."""
        if as_object:
            return None
        return NOTHING if source == PROC_NULL else self.parse(name, spec, True)

    def new_receive(self, name: str, buffer: Buffer | None, source: int, tag: int) -> Receive:
        """Make a receive from checked arguments, without posting it."""
        receive = public_receive(self.engine, name, self.rank, buffer, source, tag)
        if buffer is None:
            receive.codec = self.codec
        return receive

    def receive(self, name: str, buffer: Buffer | None, source: int, tag: int) -> Receive:
        """Start a receive into ``buffer``, or without one of an object."""
        receive = self.new_receive(name, buffer, source, tag)
        self.post(self.queues, receive)
        if source >= 0 and buffer is not None and not receive.done:
            receive.sender = self.targets.peer(source).inbound
        return receive

    def needs_operation(self, source: int) -> bool:
        """True if a receive or a probe from ``source`` can't use `poll_for`."""
        queues = self.queues
        if source == PROC_NULL or self.restricted or self.engine.tracer is not None:
            return True
        if self.engine.polling or queues.handler is not None or queues.backlogs:
            return True
        scope = current_scope.get() if self.peer_table.scoped else None
        return scope is not None and scope.aborted

    def poll_for(self, buffer: Buffer | None, source: int, tag: int) -> InlineReceive:
        """Poll a short time for a message, and receive it if it fits. No buffer means an object.

        If the result is not done, the task must yield. The result is valid until the next call.
        """
        polled, queues = self.peer_table.inline_receive, self.queues
        polled.done = polled.received = polled.claims = False
        if self.engine.must_yield():
            return polled
        self.engine.started += 1
        polled.buffer, polled.as_object = buffer, buffer is None
        polled.source, polled.tag = source, tag
        try:
            message = queues.unexpected.find(source, tag) if queues.unexpected.count else None
            if message is not None:
                assert isinstance(message, IncomingMessage)
                polled.done = True
                polled.take_message(queues, message)
                if polled.received:
                    message.recycle()
            elif source == ANY_SOURCE:
                queues.poll_for(polled, self.engine, None)
            else:
                queues.poll_for(polled, self.engine, self.targets.peer(source).writer)
        finally:
            polled.buffer = None
        return polled

    def probe_frames(self, source: int, tag: int, claims: bool, waits: bool) -> InlineReceive:
        """As `poll_for`, for a probe that no unexpected message matches.

        If it ``waits``, the caller has asked ``must_yield``. If not, ``source`` is no wildcard.
        """
        polled = self.peer_table.inline_receive
        polled.done = polled.received = polled.as_object = False
        polled.source, polled.tag, polled.claims = source, tag, claims
        if source == ANY_SOURCE:
            self.queues.poll_for(polled, self.engine, None)
        elif waits:
            self.queues.poll_for(polled, self.engine, self.targets.peer(source).writer)
        else:
            self.queues.look_in_ring(polled, self.targets.peer(source).inbound)
        return polled

    def receive_claimed(self, message: IncomingMessage, buffer: Buffer | None) -> bool:
        """As `poll_for`, for the message of a matched probe. True if it has been received."""
        if self.needs_operation(message.source) or self.engine.must_yield():
            return False
        polled = self.peer_table.inline_receive
        polled.buffer, polled.as_object, polled.received = buffer, buffer is None, False
        try:
            polled.take_message(self.queues, message)
        finally:
            polled.buffer = None
        return polled.received

    def new_probe(
        self, kind: type[PostedReceive], name: str, source: Any, tag: Any
    ) -> PostedReceive:
        """Check the arguments of a probe or a discard, and make it without posting it."""
        rank = self.check_rank(name, "source", source, True)
        receive = kind(self.engine, name, self.rank, rank, self.check_tag(name, tag, True))
        receive.prepare()
        return receive

    def post(self, queues: ReceiveQueues, receive: PostedReceive) -> None:
        """Give ``receive`` a waiting message, or have it wait, or fail it if none can come."""
        # Collectives and windows post for whichever task is polling, and so are in no scope.
        scoped = self.peer_table.scoped and queues.handler is None
        scope = current_scope.get() if scoped else None
        if receive.peer_rank == PROC_NULL:
            receive.finish(None)
        elif scope is not None and scope.aborted:
            receive.finish(scope.refusal(receive.describe()))
        elif queues.unexpected.count == 0 or not queues.match_receive(receive):
            queues.post(receive)
            if scope is not None:
                scope.add(receive)
            if self.on_wait is not None:
                self.on_wait(receive.peer_rank)
            if not self.peer_table.has_notices and receive.peer_rank >= 0:
                source = self.targets.peer(receive.peer_rank)
                if source.vc is None:
                    self.peer_table.watch(source)
            if self.peer_table.anyone_gone:
                self._check_posted(receive)

    def _check_posted(self, receive: PostedReceive) -> None:
        error = self.start_error(receive) if self.restricted and receive.parent is None else None
        if error is not None:
            receive.abandon(error)
        self.fail_if_unmatchable(receive)

    def peek(self, receive: PostedReceive) -> IncomingMessage | None:
        """The waiting message that ``receive`` would get."""
        message = self.queues.peek(receive.peer_rank, receive.tag)
        assert message is None or isinstance(message, IncomingMessage)
        return message

    def unmatchable_error(self, receive: PostedReceive) -> BaseException | None:
        """The error if no message can come for ``receive`` any more, else None."""
        if not self.peer_table.anyone_gone:
            return None
        if self.revoked:
            return revoked_error(receive)
        queues = receive.queues if receive.waiting else self.queues
        for backlog in queues.backlogs_of(receive.peer_rank):
            if backlog.may_supply(receive.tag):
                return None
        if receive.peer_rank != ANY_SOURCE:
            error_for = self.targets.peer(receive.peer_rank).gone_error
            return None if error_for is None else error_for(receive)
        dead = self.targets.dead_ranks()[self.acknowledged :]
        if not dead:
            may_send_to_itself = self.both is None and self.on_wait is None
            return None if may_send_to_itself else self._all_left_error(receive)
        return ProcFailedError(
            f"{receive.describe()}: rank {', '.join(map(str, dead))} died and may have been the "
            "sender; call Ack_failed() to go on with the others",
            dead,
        )

    def _all_left_error(self, receive: PostedReceive) -> BaseException | None:
        """Otherwise a worker whose parents have all left would wait, and they for it."""
        for rank in range(self.targets.size):
            if self.targets.peer(rank).gone_error is None:
                return None
        return PeerLeftError(f"{receive.describe()}: every rank of the other group has left")

    def fail_if_unmatchable(self, receive: PostedReceive) -> None:
        """Fail a waiting ``receive`` whose message can't come."""
        error = self.unmatchable_error(receive) if receive.waiting else None
        if error is not None:
            receive.abandon(error)

    def expire(self, receive: PostedReceive, seconds: float) -> None:
        """Withdraw ``receive`` if it still waits after ``seconds``."""
        if not receive.done:
            self.engine.call_later(seconds, partial(PostedReceive.withdraw, receive))
