"""What identifies a collective call to the other ranks: its number, and its fingerprint.

A call has a number within its tag. The two give its id, which is the tag of its messages. Each
message also carries the call's fingerprint (see `aiompi.collectives.fingerprint`).

A notice is a message that has no data for the call. There are three kinds:

- FAILED: the sender can't go on. The payload is the error.
- FINISHED: the answer to a message for a call that the sender has finished already.
- Bare: only the fingerprint, for the receiver to compare with its own.

A call that is refused for a bad tag has no number, so later calls match only if all ranks have had
equally many refused. A bare notice carries that count. Unless it is 0, one precedes each message.
"""

from collections.abc import Iterable
from types import CodeType
from typing import Any

from aiompi._util.arguments import as_int
from aiompi.collectives import fingerprint
from aiompi.collectives.fingerprint import (
    ALGORITHM_SHIFT,
    COUNT_MASK,
    NO_ROOT,
    NUMBER_MASK,
    NUMBER_SHIFT,
    OP_SHIFT,
    REFUSED_A_TAG,
    ROOT_SHIFT,
    Fingerprint,
)
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.send import Send
from aiompi.core.wire import COLLECTIVE, FAILED, NOTICE, PEER_FAILED
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import UNTYPED, compatible
from aiompi.errors import ArgumentTypeError, ErrorClass, MismatchError, MPIError, ProcFailedError

REMEMBERED_FAILURES = 64
REMEMBERED_FUNCTIONS = 256
FUNCTIONS: dict[int, tuple[CodeType, int]] = {}
"""By the id of a function's code, which is far quicker than its hash."""


def checked_tag(tag: Any) -> int | str:
    """A collective's tag as a plain int or str, or an argument error."""
    checked = str.__str__(tag) if isinstance(tag, str) else as_int(tag)
    if checked is None:
        raise ArgumentTypeError(
            f"a collective's tag is an int or a str, not {tag!r}", ErrorClass.TAG
        )
    return checked


class TagCounter:
    """The calls with one tag: how many there were, and the fingerprint of the last to finish."""

    def __init__(self, key: int, hashed: int) -> None:
        self.key, self.hashed = key, hashed
        self.calls = 0
        self.last_detail = self.last_element = self.last_count = 0
        self.failed: list[int] | None = None

    def note_failure(self, serial: int) -> None:
        """Remember that this call failed or was cancelled on some rank."""
        if not self.has_failed(serial):
            self.failed = sorted([*(self.failed or ()), serial])[-REMEMBERED_FAILURES:]

    def has_failed(self, serial: int) -> bool:
        """Whether the call has failed, or is older than the failures that are remembered."""
        failed = self.failed or []
        return serial in failed or (len(failed) == REMEMBERED_FAILURES and serial < failed[0])


class CallIdentity:
    """One call's number and fingerprint. It checks messages against them, and sends notices."""

    context: Context

    def take_number(self, counter: TagCounter, user_tag: Any, refusals: int) -> None:
        """Become the next call of a tag, with no fingerprint yet."""
        self.counter, self.user_tag = counter, user_tag
        self.serial = counter.calls
        counter.calls += 1
        number = self.serial & NUMBER_MASK
        self.id = counter.key + number
        self.held = False
        """True while the id may still change. See `aiompi.collectives.tags`."""
        self.refusals = refusals
        self.detail = number << NUMBER_SHIFT | (REFUSED_A_TAG if refusals else 0)
        self.count = 0
        self.element = UNTYPED
        self.exact_element = False
        self.function: Any = None
        """The user's function, if the call is a reduction with one."""

    def renumber(self, counter: TagCounter, serial: int) -> None:
        """Take the number that a ``held`` call has now that its tag was retired."""
        number = serial & NUMBER_MASK
        self.counter, self.serial, self.id = counter, serial, counter.key + number
        self.detail = self.detail & ~(NUMBER_MASK << NUMBER_SHIFT) | number << NUMBER_SHIFT

    def set_fingerprint(
        self, kind: int, op: int, algorithm: int, root: int, count: int, element: int
    ) -> None:
        """A ``root`` of -1 means that the call has none."""
        root_bits = root & NO_ROOT
        self.detail |= (
            kind | op << OP_SHIFT | algorithm << ALGORITHM_SHIFT | root_bits << ROOT_SHIFT
        )
        self.count = count
        self.element = element

    def add_function(self, code: CodeType) -> None:
        """Add the code of a reduction's operation, in the bits that its root does not need."""
        known = FUNCTIONS.get(id(code))
        if known is None:
            if len(FUNCTIONS) == REMEMBERED_FUNCTIONS:
                FUNCTIONS.clear()
            known = FUNCTIONS[id(code)] = fingerprint.function_bits(code)
        bits, root_bits = known[1], 0
        if self.detail >> ROOT_SHIFT & NO_ROOT != NO_ROOT:
            while root_bits < self.context.size:
                root_bits = root_bits << 1 | 1
        self.detail ^= bits & ~(root_bits << ROOT_SHIFT)

    def save_fingerprint(self) -> None:
        """Leave the fingerprint with the tag, to be compared with messages that come late."""
        counter = self.counter
        counter.last_detail, counter.last_element = self.detail, self.element
        counter.last_count = self.count

    def count_in(self, count: int) -> int:
        """A message's ``count`` without the shape that it may carry."""
        return count if self.count > COUNT_MASK else count & COUNT_MASK

    def is_same(self, detail: int, count: int, element: int) -> bool:
        """True if a message plainly has this fingerprint. After False, ask `agrees`."""
        if detail != self.detail or self.count_in(count) != self.count:
            return False
        return element == self.element or self.count & COUNT_MASK == 0

    def agrees(self, message: IncomingMessage) -> bool:
        """Whether the sender of ``message`` made the same call."""
        if self.count_in(message.count) != self.count:
            return False
        if message.detail != self.detail and not fingerprint.agree_but_for_function(
            message.detail, self.detail, self.context.size
        ):
            return False
        if message.element == self.element or self.count & COUNT_MASK == 0:
            return True
        return not self.exact_element and compatible(message.element, self.element)

    def mismatch(self, message: IncomingMessage) -> MismatchError:
        """The error for a message that does not agree."""
        if (message.detail ^ self.detail) & REFUSED_A_TAG:
            return self.refusals_mismatch(message.source, 0 if self.refusals else 1)
        size, count = self.context.size, self.count_in(message.count)
        calls = {
            self.context.rank: Fingerprint(self.detail, self.element, self.count, size),
            message.source: Fingerprint(message.detail, message.element, count, size),
        }
        where = f"collective call {self.serial + 1} with tag {self.user_tag!r}"
        return fingerprint.mismatch(where, calls)

    def refusals_mismatch(self, source: int, refusals: int) -> MismatchError:
        """The error for a rank that has had another number of calls refused."""
        rank = self.context.rank
        ranks = (source, rank) if refusals > self.refusals else (rank, source)
        return fingerprint.refusals_mismatch(*ranks)

    def notify(self, ranks: Iterable[int], flags: int, payload: bytes) -> None:
        """Send a notice to each of ``ranks`` but this one."""
        context = self.context
        if context.peer_table.leaving or context.revoked:
            return  # the CLOSE frame tells them, or the revocation
        if self.held:
            return  # they are told when the id is final
        for rank in ranks:
            if rank != context.rank:
                send_notice(
                    context, rank, self.id, flags, payload, self.detail, self.element, self.count
                )

    def send_fingerprint(self, ranks: list[int]) -> None:
        """Send a bare notice."""
        self.notify(ranks, 0, self.refusals.to_bytes(8) if self.refusals else b"")

    def send_failure(self, name: str, error: BaseException) -> None:
        """Tell all other ranks that this call, of the method ``name``, has failed."""
        context = self.context
        # The others trust PEER_FAILED, and a user's function may raise any error at all.
        dead = set(context.rank_map.dead_ranks())
        died = isinstance(error, ProcFailedError) and dead.issuperset(error.ranks)
        flags = FAILED | (PEER_FAILED if died else 0)
        if not isinstance(error, MPIError):
            error = MPIError(f"{name} on rank {context.rank} raised {error!r}")
        self.notify(range(context.size), flags, fingerprint.pack_cause(error))


def send_notice(
    context: Context,
    rank: int,
    call_id: int,
    flags: int,
    payload: bytes,
    detail: int,
    element: int,
    count: int,
) -> None:
    """Send ``rank`` a notice. The last three arguments are its fingerprint."""
    buffer = Buffer()
    buffer.hold(payload)
    buffer.cover(buffer, 0, len(payload), element)
    notice = Send(context.engine, "notice", context.rank, rank, call_id)
    notice.prepare(context.id + 1, buffer, COLLECTIVE | NOTICE | flags)
    notice.detail, notice.count = detail, count
    context.start_send(notice)


def read_notice(notice: IncomingMessage) -> bytes:
    """The payload of a notice."""
    if notice.target is None:
        notice.pull(None)
    assert notice.target is not None
    return notice.target.read(0, notice.size)
